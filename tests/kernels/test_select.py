"""Which back end the settings give, and the reason that is given when it cannot run."""

import warnings

import pytest
import torch

from lorafleet.kernels.cpu import library
from lorafleet.kernels.cpu.library import usable_instruction_sets
from lorafleet.kernels.errors import KernelsUnavailable
from lorafleet.kernels.select import Sizes, choose_backend, uses_gpu, warn_of_cpu


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def chosen(kernels="auto", isa="auto", dtype="auto", may_use_gpu=True):
    backend = choose_backend(kernels, isa, dtype, Sizes(1, 1, 1, 1, 1), 0, may_use_gpu)
    backend.close()
    return backend.name


def pretend_built(monkeypatch, *built):
    path = library._path
    monkeypatch.setattr(library, "_path", lambda isa: path(isa) if isa in built else None)


def test_the_native_kernels_were_built():
    assert "portable" in usable_instruction_sets()


def test_the_default_is_the_fastest_instruction_set():
    assert chosen() == f"cpu ({usable_instruction_sets()[-1]})"


def test_each_back_end_can_be_asked_for(isa):
    assert chosen("cpu", isa) == f"cpu ({isa})"
    assert chosen("reference", isa) == "reference"


def test_without_native_kernels_the_default_says_that_it_is_slow(monkeypatch):
    pretend_built(monkeypatch)
    assert chosen().startswith("reference (slow: the native CPU kernels were not built")


@pytest.mark.parametrize("setting", [{"kernels": "cpu"}, {"isa": "portable"}])
def test_kernels_that_were_asked_for_are_never_replaced(monkeypatch, setting):
    pretend_built(monkeypatch)
    with pytest.raises(KernelsUnavailable, match="compiler"):
        chosen(**setting)


def test_a_missing_instruction_set_is_refused_with_the_usable_ones(monkeypatch):
    pretend_built(monkeypatch, "portable")
    assert chosen() == "cpu (portable)"
    with pytest.raises(KernelsUnavailable, match=r"avx2 .* use portable"):
        chosen(isa="avx2")


def test_the_default_takes_a_gpu_unless_a_cpu_or_the_interpreter_was_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert uses_gpu("auto", "auto") and uses_gpu("triton", "auto")
    assert not uses_gpu("cpu", "auto") and not uses_gpu("auto", "avx2")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert not uses_gpu("auto", "auto") and not uses_gpu("triton", "auto")


def test_triton_without_a_gpu_is_refused_with_the_way_to_interpret_it(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(KernelsUnavailable, match="no GPU; TRITON_INTERPRET=1"):
        chosen("triton")


def test_the_interpreter_refuses_the_type_that_it_multiplies_wrongly(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(KernelsUnavailable, match="bfloat16"):
        chosen("triton", dtype="bfloat16")


def test_a_replica_that_was_given_no_gpu_takes_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert chosen(may_use_gpu=False).startswith("cpu")
    with pytest.raises(KernelsUnavailable, match="given no GPU"):
        chosen("triton", may_use_gpu=False)


def test_a_driver_that_torch_cannot_use_is_one_sentence_and_the_default_takes_the_cpu(
    monkeypatch, caplog, recwarn
):
    words = "The NVIDIA driver on your system is too old (found version 12020). Please update it."

    def refuse(_):
        raise RuntimeError(words)

    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: bool(warnings.warn(words, stacklevel=1))
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", refuse)
    warn_of_cpu.cache_clear()
    assert not uses_gpu("auto", "auto") and chosen().startswith("cpu")
    with pytest.raises(KernelsUnavailable, match=r"12020.*update the driver"):
        chosen("triton")
    (said,) = caplog.messages
    assert "on the CPU" in said and "too old (found version 12020)" in said and ". " not in said
    assert not [warning for warning in recwarn if "NVIDIA" in str(warning.message)]
