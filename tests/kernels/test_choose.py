import pytest

from lorafleet.kernels.choose import choose_backend
from lorafleet.kernels.cpu import library
from lorafleet.kernels.cpu.library import KernelsUnavailable, usable_instruction_sets


def chosen(kernels="auto", isa="auto"):
    backend = choose_backend(kernels, isa, "auto", slots=1, sites=1, threads=1)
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
