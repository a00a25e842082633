"""The settings model, which repeats the choices of lower layers so as not to import torch."""

import pytest

from lorafleet.cluster.settings import Settings
from lorafleet.kernels.cpu.library import InstructionSet
from lorafleet.kernels.select import Kernels
from lorafleet.kernels.weights import DType
from lorafleet.models.checkpoint.load import Quantization
from lorafleet.worker.engine.request import LogprobsMode

CHOICES = {
    "dtype": DType,
    "quantization": Quantization,
    "kernels": Kernels,
    "cpu_isa": InstructionSet,
    "logprobs_mode": LogprobsMode,
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_flag_offers_exactly_the_choices_that_the_engine_has(name):
    assert Settings.model_fields[name].annotation == CHOICES[name]
