"""Random weights, and a back end beside the reference that it must agree with."""

import torch

from lorafleet.kernels.batch import Batch, Chunk
from lorafleet.kernels.choose import choose_backend
from lorafleet.kernels.quantize import quantize
from lorafleet.kernels.weights import Update

SLOTS, SITES = 6, 4
FORMATS = ["float32", "bfloat16", "float16", "int8", "int4"]
UNTOUCHED = 777.0


def weight(outputs, inputs, form="float32"):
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


def tokens(ids, slots):
    return Batch.of([Chunk([each], 0, [0], slot) for each, slot in zip(ids, slots, strict=True)])


def open_backend(isa, dtype, threads=2):
    kernels, isa = ("reference", "auto") if isa == "reference" else ("cpu", isa)
    return choose_backend(kernels, isa, dtype, slots=SLOTS, sites=SITES, threads=threads)


def install(backend, adapters):
    for slot, adapter in enumerate(adapters):
        backend.install(slot, backend.pack_adapter(adapter))


class Pair:
    def __init__(self, isa, dtype):
        self.isa, self.dtype = isa, dtype
        self.native, self.reference = open_backend(isa, dtype), open_backend("reference", dtype)

    def agree(self, run, form="float32", tolerance=2e-5):
        """Only the fast mode with integer weights rounds activations, and so may differ more."""
        if self.dtype != "float32" and form.startswith("int"):
            tolerance = 0.04
        ours, expected = run(self.native), run(self.reference)
        torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)
