"""Steps to count, tune and time: their sequences, and a decoder of random weights to run them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from lorafleet.kernels.batch import BASE_SLOT, PAGE_SIZE, Batch
from lorafleet.kernels.triton.backend import TritonBackend
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.decoder.decoder import Decoder
from lorafleet.models.parallel import Parallelism

from ..random_model import Lookalike, RandomBase, random_adapter, random_head

_DELTA_NET = tuple(f"delta_{role}" for role in ("q", "k", "v", "z", "b", "a", "out"))
_MLPS = tuple(kind + role for kind in ("", "expert_", "shared_") for role in ("gate", "up", "down"))
_OTHERS = "shared_router", "layer_inputs", "input_gate", "input_projection"
ATTENTION = ("q", "q_gate", "k", "v", "o", *_DELTA_NET)
ALL_LINEAR = (*ATTENTION, *_MLPS, *_OTHERS)
ADAPTED = {"all": ALL_LINEAR, "attention": ATTENTION, "heads": ALL_LINEAR}
"""The roles that each kind of adapter changes. `heads` also brings one of a few whole heads."""
OWN_HEADS = 4
_DISTINCT_ADAPTERS = 7


class Source(NamedTuple):
    """The source of a random base: a config and a format, or the folder of a model to imitate."""

    model: object
    format: str = "dense"
    quantization: str = "none"

    def open(self, layers=None):
        """The base, or that many of its layers with at least one of each kind."""
        if isinstance(self.model, dict):
            return RandomBase(self.model, self.format, layers=layers)
        return Lookalike(BaseCheckpoint(self.model), layers)


class Load(NamedTuple):
    """The sequences of one step. They take the adapters in equal runs, or the base if none."""

    decoding: int = 0
    """The number of sequences that add one token, each after `context` tokens."""
    prompts: tuple[int, ...] = ()
    """The lengths of whole prompts."""
    adapters: int = 0
    context: int = 512
    adapted: str = "all"
    """The kind of the adapters, of those in ADAPTED."""

    @property
    def sequences(self):
        return self.decoding + len(self.prompts)

    @property
    def tokens(self):
        return self.decoding + sum(self.prompts)

    def __str__(self):
        parts = [f"{self.decoding} decoding after {self.context}"] if self.decoding else []
        parts += [f"a prompt of {length}" for length in self.prompts]
        adapters = {0: "the base", 1: "1 adapter"}.get(self.adapters, f"{self.adapters} adapters")
        kinds = {"attention": " of attention only", "heads": " with own heads"}
        return f"{' and '.join(parts)}, on {adapters}" + kinds.get(self.adapted, "")

    def chunks(self):
        """The rows of `Batch.chunks`, for a block table that has the sequences end to end."""
        counts = np.array([1] * self.decoding + list(self.prompts))
        past = np.array([self.context] * self.decoding + [0] * len(self.prompts))
        pages = _entries(counts + past)
        columns = counts.cumsum() - counts, counts, past, pages.cumsum() - pages
        return np.column_stack(columns).astype(np.int32)

    @property
    def pages(self):
        _, count, past, start = self.chunks()[-1]
        return int(start + _entries(count + past))

    def batch(self, vocab_size):
        """The step's batch, with random tokens."""
        chunks = self.chunks()
        first, counts, past, _ = chunks.T
        slots = np.arange(self.sequences) * self.adapters // self.sequences
        slots = np.repeat(slots if self.adapters else slots + BASE_SLOT, counts)
        positions = (np.arange(self.tokens) + np.repeat(past - first, counts)).astype(np.int32)
        ids = np.random.default_rng(0).integers(vocab_size, size=self.tokens, dtype=np.int32)
        return Batch(slots.tolist(), ids, positions, np.zeros_like(ids), chunks)


def _entries(lengths):
    """The entries that sequences take in a block table. A recurrent state needs two."""
    return np.maximum(-(-lengths // PAGE_SIZE), 2)


def open_backend(device, base, loads, dtype="auto", kind=TritonBackend):
    """A Triton back end of the class `kind`, with room for any of the loads."""
    slots = max(1, *(load.adapters for load in loads))
    tokens, sequences = max(load.tokens for load in loads), max(load.sequences for load in loads)
    return kind(device, dtype, slots, len(base.site_map.sites), tokens, sequences)


class Model:
    """A decoder that can run any of the loads, on pages that are scattered over its cache."""

    def __init__(self, backend, base, loads, quantization="none", repeatable=False):
        """A `repeatable` model leaves its recurrent states as they are, and writes to others."""
        self.backend, self.base = backend, base
        self._slots, self._installed = max(load.adapters for load in loads), None
        tokens, pages = max(load.tokens for load in loads), max(load.pages for load in loads)
        shard = Parallelism().shard(base.spec, 0)
        self.decoder = Decoder(base, backend, quantization, tokens, shard, None)
        tables = self.decoder.kv_groups.tables
        order = torch.randperm(tables * pages, generator=torch.Generator().manual_seed(0))
        strides = torch.tensor(self.decoder.table_strides)[:, None]
        self.block_tables = (order.view(tables, pages) * strides).int().to(backend.device)
        sequences = max(load.sequences for load in loads)
        self.first_written = sequences if repeatable else 0
        """The state that a batch's first sequence writes. It reads state 0."""
        states = self.first_written + sequences
        self._forward = self.decoder.bind(tables * pages, self.block_tables, states)

    def install(self, lora_rank, adapted="all"):
        """Fill the slots. Each has its own copy on the device, of one of a few random adapters."""
        if self._installed == (lora_rank, adapted):
            return
        self._installed, packed = (lora_rank, adapted), []
        for seed in range(min(self._slots, _DISTINCT_ADAPTERS)):
            adapter = random_adapter(self.base, lora_rank, ADAPTED[adapted], seed)
            if adapted == "heads":
                adapter = replace(adapter, head=random_head(self.base, seed % OWN_HEADS))
            packed.append(self.backend.pack_adapter(adapter))
        for slot in range(self._slots):
            self.backend.install(slot, packed[slot % len(packed)])

    def batch(self, load):
        return load.batch(self.base.spec.vocab_size)

    def forward(self, batch):
        if self.decoder.kv_groups.recurrent:
            entries = batch.chunks[:, 3]
            states = np.arange(len(entries), dtype=np.int32)
            pairs = (entries, entries + 1), (states, states + self.first_written)
            self.backend.write_entries(self.block_tables[-1], *map(np.concatenate, pairs))
        self._forward(batch)

    def step(self, batch):
        """Run a step, and return the logits at each sequence's last token."""
        self.forward(batch)
        return self.decoder.logits(batch, last_tokens(batch))


def last_tokens(batch):
    """The index of each sequence's last token."""
    first, counts, _, _ = batch.chunks.T
    return (first + counts - 1).tolist()
