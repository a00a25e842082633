"""Checks a step on the device against the reference back end, which runs on the CPU in float32.

- Both have the same weights and adapters, and the same random keys, values and states.
- Before each run, all that the step should write is filled with NaN: activations, scratch, logits,
  the new states and the new tokens' places in the KV cache. So nothing right is left over from an
  earlier run.
- Rounding may swap two experts whose scores are close, which would look like a fault. So both take
  their experts from fixed random scores, and the router's own scores are compared as an output.
"""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from lorafleet.kernels.batch import PAGE_SIZE
from lorafleet.kernels.reference import ReferenceBackend
from lorafleet.kernels.triton.backend import TritonBackend
from lorafleet.kernels.weights import QuantizedWeight

from .workload import Load, Model, last_tokens, open_backend

MOST_ERROR = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}
"""The error that any row of a few layers' logits may have, relative to the row's size.

Rounding each op's result to bfloat16 gives up to 0.02 in two layers.
"""
_PROMPT_ROWS, _ROWS_AT_ONCE = 128, 32
_STATE_STD = 0.1  # A new token then weighs about as much as the state.


def row_error(values, expected):
    """The largest relative error of any row, or infinity if a value is not finite."""
    values, expected = values.float(), expected.to(values.device, torch.float32)
    values = values[:, : expected.shape[1]]  # Logits may be padded.
    errors = (values - expected).norm(dim=1) / expected.norm(dim=1)
    return errors.nan_to_num(torch.inf, torch.inf).max().item()


class _Watched:
    """A mixin for a back end, which notes its buffers and caches and fixes its experts' scores."""

    def __init__(self, *arguments):
        self.buffers, self.router_scores = [], None
        self.caches, self.states = {}, {}
        """Each `PagedCache`, and each op's recurrent states, once a step has run or been recorded.

        The states are viewed in the reference's order, as [states, ...].
        """
        super().__init__(*arguments)

    def buffer(self, *arguments, **named):
        self.buffers.append(super().buffer(*arguments, **named))
        return self.buffers[-1]

    def attend(self, qkv, attention, cache, *rest):
        self.caches[id(cache)] = cache
        super().attend(qkv, attention, cache, *rest)

    def convolve(self, x, convolution, cache, *rest):
        self.states[id(convolution)] = cache.values
        super().convolve(x, convolution, cache, *rest)

    def delta_rule(self, qkv, ba, rule, cache, *rest):
        by_head = cache.values.unflatten(1, (rule.value_heads, -1))
        if isinstance(self, TritonBackend):
            self.states[id(rule)] = by_head.unflatten(2, (rule.value_size, rule.key_size)).mT
        else:
            self.states[id(rule)] = by_head.unflatten(2, (rule.key_size, rule.value_size))
        super().delta_rule(qkv, ba, rule, cache, *rest)

    def mix_experts(self, x, scores, experts, *rest):
        self.router_scores, generator = scores, torch.Generator().manual_seed(experts.gate.site)
        fixed = torch.rand(scores.shape, generator=generator).argsort(1) / 16
        super().mix_experts(x, fixed.to(scores), experts, *rest)


class WatchedTriton(_Watched, TritonBackend):
    """The Triton back end, with access to its KV cache and its recurrent states."""

    def fill_caches(self, std):
        """Write random keys, values and states."""
        for cache in self.caches.values():
            cache.pages.normal_(std=std)
        for states in self.states.values():
            states.normal_(std=_STATE_STD)


class _WatchedReference(_Watched, ReferenceBackend):
    def pack(self, weight):
        """Decode a quantized weight once, and not in every step."""
        return weight.decode() if isinstance(weight, QuantizedWeight) else super().pack(weight)


class PoisonedScratch(TorchFunctionMode):
    """Fills each new empty tensor of floats with NaN."""

    def __torch_function__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **(named or {}))
        is_new = function in (torch.empty, torch.empty_like, torch.Tensor.new_empty)
        return result.fill_(torch.nan) if is_new and result.is_floating_point() else result


class CheckedModel(Model):
    """A model on the device, with a twin on the reference back end."""

    def __init__(self, device, base, loads, quantization="none", dtype="auto"):
        backend = open_backend(device, base, loads, dtype, WatchedTriton)
        super().__init__(backend, base, loads, quantization, repeatable=True)
        self.most_error = MOST_ERROR[backend.cache_dtype]
        name = str(backend.cache_dtype).removeprefix("torch.")
        reference = _WatchedReference(name, self._slots)
        self._twin = Model(reference, base, loads, quantization, repeatable=True)
        self._twin.step(self.batch(Load(1, context=0)))  # It shows its caches only as it runs.

    def install(self, *arguments):
        super().install(*arguments)
        self._twin.install(*arguments)

    def checker(self, load):
        """Return a function that runs the load's step, and gives its error against the twin's."""
        self.backend.fill_caches(std=2)  # With such keys, a query attends to only a few tokens.
        self._copy_to_twin(load)
        batch = self.batch(load)
        # An odd stride reaches every row of a tile.
        rows = list(range(load.decoding, load.tokens, sum(load.prompts) // _PROMPT_ROWS | 1))
        expected = _outputs(self._twin, batch, rows, len(batch))
        expected = [values.to(self.backend.device) for values in expected]

        def check():
            self._poison(batch)
            with PoisonedScratch():
                outputs = _outputs(self, batch, rows, _ROWS_AT_ONCE)
            return max(map(row_error, outputs, expected))

        return check

    def _copy_to_twin(self, load):
        ours, theirs = self.backend, self._twin.backend
        for cache, twin in zip(ours.caches.values(), theirs.caches.values(), strict=True):
            pages = twin.block_table[: load.pages].long()
            held = cache.pages[pages.to(ours.device)].permute(0, 3, 1, 2, 4)
            twin.pages.unflatten(0, (-1, PAGE_SIZE))[pages] = held.contiguous().cpu()
        for states, twin in zip(ours.states.values(), theirs.states.values(), strict=True):
            twin[: load.sequences] = states[: load.sequences].cpu()

    def _poison(self, batch):
        for buffer in self.backend.buffers:
            buffer.fill_(torch.nan)
        _, counts, _, starts = batch.chunks.T
        entries, places = (
            torch.from_numpy(values).to(self.backend.device, torch.int64)
            for values in (
                np.repeat(starts, counts) + batch.positions // PAGE_SIZE,
                batch.positions % PAGE_SIZE,
            )
        )
        for cache in self.backend.caches.values():
            cache.pages[cache.block_table[entries].long(), :, :, places] = torch.nan
        for states in self.backend.states.values():
            states[self.first_written :] = torch.nan


def _outputs(model, batch, prompt_rows, rows_at_once):
    """Run a step, and return its new states, and the logits of some prompt and all last tokens."""

    def take_logits(rows):
        logits = model.decoder.logits(batch, rows)
        copy = logits.clone()
        logits.fill_(torch.nan)  # The head has one buffer for all its calls.
        return copy

    model.forward(batch)
    written = slice(model.first_written, model.first_written + len(batch.chunks))
    outputs = [states[written].flatten(1).clone() for states in model.backend.states.values()]
    if prompt_rows:
        starts = range(0, len(prompt_rows), rows_at_once)
        pieces = (prompt_rows[start : start + rows_at_once] for start in starts)
        outputs.append(torch.cat(list(map(take_logits, pieces))))
    outputs.append(take_logits(last_tokens(batch)))
    if model.backend.router_scores is not None:
        outputs.append(model.backend.router_scores[: len(batch)].clone())
    return outputs
