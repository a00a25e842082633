"""Stores and registries hold a base's fingerprints, so no release may compute others."""

import hashlib

import numpy as np
import pytest
import tiny
import torch
import towers

from lorafleet.cluster.base_model import ServedModel
from lorafleet.cluster.settings import Settings

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MAKERS = {
    "dense": lambda folder: tiny.make_base(folder, "llama"),
    "expert": lambda folder: tiny.make_base(folder, "qwen3_moe", **EXPERTS),
    "vision": lambda folder: towers.make_base(folder, "qwen2_5_vl"),
}
# As format 1 wrote them: the base's, the two rounded ones, and the layers'.
RELEASED = {
    "dense": ("740197241f57ed7c", "4ed11cd6041f0c9b", "bd68b346ba703659", "ebda81f3fad8b009"),
    "expert": ("81813b132c440cfc", "18bd10f2f4bcfbf4", "e475f4208b958ee6", "2dafab51c7c81f5e"),
    "vision": ("c6fa3a9d68fc4f15", "0446b9038a5936f4", "51db1958922202d2", "55d2fff49992b79f"),
}


def fixed_values(name, shape):
    """Values that depend on `name` alone, and on no library's random numbers."""
    data = hashlib.shake_128(name.encode()).digest(2 * shape.numel())
    return torch.from_numpy(np.frombuffer(data, "<i2") / np.float32(2**15)).view(shape)


@pytest.mark.parametrize("kind", MAKERS)
def test_a_base_keeps_the_fingerprints_that_a_release_stored(tmp_path, kind):
    folder = MAKERS[kind](tmp_path)
    tiny.edit_tensors(
        folder,
        lambda tensors: {
            name: fixed_values(kind + name, old.shape) for name, old in tensors.items()
        },
        "model.safetensors",
    )
    served = ServedModel.open(Settings(model=str(folder)), folder)
    base = served.base
    found = (base.fingerprint, *base.rounded_fingerprints(), served.layers_fingerprint())
    assert found == RELEASED[kind]
