"""Random weights, and a back end beside the reference that it must agree with."""

from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from lorafleet.kernels.batch import BASE_SLOT, Batch
from lorafleet.kernels.interface import PLAIN_LOOKUP, PagedCache, Part
from lorafleet.kernels.quantize import quantize
from lorafleet.kernels.select import Sizes, choose_backend
from lorafleet.kernels.weights import Update

SLOTS, SITES = 6, 4
FORMATS = ["float32", "bfloat16", "float16", "int8", "int4"]
UNTOUCHED = 768.0
ROUNDING = {"float32": 0, "float16": 8e-3, "bfloat16": 6e-2}
"""The most error in any one value, about 8 units of the last place. A row may have a quarter."""
TRITON_DTYPES = list(ROUNDING)[: 3 if torch.cuda.is_available() else 2]


def weight(outputs, inputs, form="float32"):
    """A random weight in one of FORMATS, scaled so that its products are near 1."""
    values = torch.randn(outputs, inputs) * inputs**-0.5
    if form.startswith("int"):
        return quantize(values, int(form[3:]))
    return values.to(getattr(torch, form))


def low_rank(outputs, inputs, lora_rank, form="float32", **fields):
    return Update(weight(lora_rank, inputs, form), weight(outputs, lora_rank, form), 0.7, **fields)


def buffer(rows, width):
    """A view with room on every side, for `assert_only_wrote` to look at."""
    return torch.full((rows + 3, width + 45), UNTOUCHED)[1:, 5 : 5 + width]


def filled(values):
    """`values` in a strided buffer, whose surroundings would spoil any sum that read them."""
    view = buffer(*values.shape)
    view._base.fill_(torch.nan)
    view[: len(values)] = values
    return view


def assert_only_wrote(view, rows):
    whole = view._base.clone()
    whole[1 : 1 + rows, 5 : 5 + view.shape[1]] = UNTOUCHED
    assert (whole == UNTOUCHED).all()


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, after `past` earlier ones."""

    token_ids: list
    past: int = 0
    pages: list = ()
    slot: int = BASE_SLOT
    rotary_set: int = 0


def project(backend, x, weights, slots, adapters=(), bias=None):
    install(backend, adapters)
    parts = [Part(backend.pack(w), site, bias) for site, w in enumerate(weights)]
    out = buffer(len(slots), sum(w.shape[0] for w in weights))
    backend.project(filled(x), parts, Batch(slots), out)
    assert_only_wrote(out, len(slots))
    return out[: len(slots)]


def batch_of(chunks):
    """The batch of some chunks, for a block table that holds their pages end to end."""
    tokens, table, entries = [], [], 0
    for chunk in chunks:
        table.append((len(tokens), len(chunk.token_ids), chunk.past, entries))
        entries += len(chunk.pages)
        for position, token in enumerate(chunk.token_ids, chunk.past):
            tokens.append((chunk.slot, token, position, chunk.rotary_set))
    slots, *columns = np.array(tokens, np.int32).T.copy()
    return Batch(slots.tolist(), *columns, np.array(table, np.int32))


def attend_chunks(backend, qkv, shape, cache, chunks, out):
    pages = [page for chunk in chunks for page in chunk.pages]
    block_table = torch.tensor(pages, dtype=torch.int32, device=backend.device)
    backend.attend(filled(qkv), shape, PagedCache(cache, block_table), batch_of(chunks), out)


def tokens(ids, slots):
    return batch_of([Chunk([token], slot=slot) for token, slot in zip(ids, slots, strict=True)])


def open_backend(isa, dtype, threads=2):
    """Open a small back end. `isa` is a CPU instruction set, "reference" or "triton"."""
    kernels, isa = (isa, "auto") if isa in ("reference", "triton") else ("cpu", isa)
    return choose_backend(kernels, isa, dtype, Sizes(SLOTS, SITES, threads, 12, 12))


def with_tiles_of(backend, architecture):
    """Give an interpreted Triton back end the tiles of a kind of device. A GPU keeps its own."""
    if not torch.cuda.is_available():
        tiles = backend._device.tiles(backend.cache_dtype)
        tiles.target = tiles.target._replace(architecture=architecture)


def poison_scratch(monkeypatch):
    """Fill each float tensor from `torch.empty` with NaN, so that reading it unwritten shows."""
    empty = torch.empty

    def poisoned(*size, **options):
        tensor = empty(*size, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty", poisoned)


class OnDevice:
    """Gives a back end the host's float32 tensors, by way of twins with the same strides."""

    def __init__(self, backend):
        self.backend = backend

    def __getattr__(self, name):
        return getattr(self.backend, name)

    @contextmanager
    def _twins(self, *views, exact=False):
        dtype = torch.float32 if exact else self.cache_dtype
        wholes = {id(_whole(view)): _whole(view) for view in views if view is not None}
        twins = {key: host.to(self.device, dtype, copy=True) for key, host in wholes.items()}
        yield [
            v if v is None else twins[id(_whole(v))].as_strided(v.shape, v.stride(), _offset(v))
            for v in views
        ]
        for key, twin in twins.items():
            wholes[key].copy_(twin)

    def embed(self, table, scale, batch, out, lookup=PLAIN_LOOKUP):
        with self._twins(out) as (out,):
            self.backend.embed(table, scale, batch, out, lookup)

    def overlay(self, x, rows, marks, batch, add=False):
        with self._twins(x, rows) as (x, rows):
            self.backend.overlay(x, rows, marks.to(self.backend.device), batch, add)

    def add(self, x, y, scale, batch):
        with self._twins(x, y) as (x, y):
            self.backend.add(x, y, scale, batch)

    def normalize(self, x, norm, batch, out, add=None):
        norm = replace(norm, weight=norm.weight.to(self.device))
        with self._twins(x, out, add) as (x, out, add):
            self.backend.normalize(x, norm, batch, out, add)

    def project(self, x, parts, batch, out):
        parts = [self._part(part) for part in parts]
        with self._twins(x, out) as (x, out):
            self.backend.project(x, parts, batch, out)

    def angles(self, frequencies, gain, batch, out):
        with self._twins(out, exact=True) as (out,):
            self.backend.angles(frequencies.to(self.device), gain, batch, out)

    def rotate(self, x, angles, head_size, batch):
        with self._twins(x) as (x,), self._twins(angles, exact=True) as (angles,):
            self.backend.rotate(x, angles, head_size, batch)

    def _vector(self, part):
        return Part(part.weight.to(self.device), part.site)

    def attend(self, qkv, attention, cache, batch, out, sinks=None):
        with self._twins(qkv, out) as (qkv, out):
            sinks = sinks and self._vector(sinks)
            self.backend.attend(qkv, attention, cache, batch, out, sinks)

    def gate(self, x, gates, activation, batch):
        with self._twins(x, gates) as (x, gates):
            self.backend.gate(x, gates, activation, batch)

    def convolve(self, x, convolution, cache, batch, out):
        convolution = replace(convolution, weight=convolution.weight.to(self.device))
        with self._twins(x, out) as (x, out):
            self.backend.convolve(x, convolution, cache, batch, out)

    def delta_rule(self, qkv, ba, rule, cache, batch, out):
        vectors = {name: self._vector(getattr(rule, name)) for name in ("rates", "step_bias")}
        with self._twins(qkv, ba, out) as (qkv, ba, out):
            self.backend.delta_rule(qkv, ba, replace(rule, **vectors), cache, batch, out)

    def activate(self, x, activation, batch, out):
        with self._twins(x, out) as (x, out):
            self.backend.activate(x, activation, batch, out)

    def mix_experts(self, x, scores, experts, batch, out, shared=None):
        roles = {name: getattr(experts, name) for name in ("gate", "up", "down")}
        experts = replace(experts, **{name: self._part(part) for name, part in roles.items()})
        if scales := experts.scales:
            experts = replace(experts, scales=self._vector(scales))
        with self._twins(x, scores, out, shared) as (x, scores, out, shared):
            self.backend.mix_experts(x, scores, experts, batch, out, shared)

    def _part(self, part):
        return part if part.bias is None else replace(part, bias=part.bias.to(self.device))

    def record_head(self, x, head, soft_cap):
        with self._twins(x) as (x,):
            logits = self.backend.record_head(x, head, soft_cap)
        return lambda batch, tokens: logits(batch, tokens).cpu()


def _whole(view):
    return view if view._base is None else view._base


def _offset(view):
    return view.storage_offset() - _whole(view).storage_offset()


def install(backend, adapters):
    for slot, adapter in enumerate(adapters):
        backend.install(slot, backend.pack_adapter(adapter))


class Pair:
    """A back end under test, and the reference at the same precision."""

    def __init__(self, isa, dtype):
        self.isa, self.dtype = isa, dtype
        self.backend, self.reference = open_backend(isa, dtype), open_backend("reference", dtype)
        self.native = OnDevice(self.backend) if isa == "triton" else self.backend
        self.rounding = ROUNDING[dtype] if isa == "triton" else 0

    def agree(self, run, form="float32", tolerance=2e-5):
        """Assert that run(backend) gives the same on both, within what the back end rounds."""
        # On the CPU, only the fast mode with integer weights rounds activations.
        if self.dtype == "auto" and form.startswith("int"):
            tolerance = 0.04
        tolerance = max(tolerance, self.rounding)
        ours, expected = run(self.native), run(self.reference)
        torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)
        if self.rounding:
            results = [(ours, expected)]
            if not torch.is_tensor(ours):
                results = zip(ours, expected, strict=True)
            for result in results:
                assert_rows_close(*result, self.rounding / 4)


def assert_rows_close(ours, expected, tolerance):
    """Assert that each row's error is within `tolerance` of its size, or of the average row's.

    Sizes are root mean squares. Rounding errors average out in those, so this bound can be much
    tighter than one for single values, and it sees a small change to a whole row.
    """
    live = expected.isfinite() & (expected != UNTOUCHED)
    errors = (ours - expected).where(live, 0).square().sum(-1)
    squares = expected.where(live, 0).square().sum(-1)
    average = squares.sum() / live.sum().clamp(min=1) * live.sum(-1)
    excess = errors > tolerance**2 * squares.maximum(average)
    assert not excess.any(), f"rows {excess.nonzero().tolist()} differ by more than {tolerance}"
