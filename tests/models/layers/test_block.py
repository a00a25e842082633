"""A new kind of layer is one file. This is that file, for a block that the source lacks."""

import copy
from dataclasses import dataclass, replace

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError, ModelError
from lorafleet.models.families import table
from lorafleet.models.families.llama import llama
from lorafleet.models.families.standard import in_layers
from lorafleet.models.layers.block import Block, SiteSpec
from lorafleet.models.layers.splits import Split
from lorafleet.models.parallel import Parallelism

HIDDEN, CHANNELS = tiny.SIZES["hidden_size"], 3


@dataclass(frozen=True)
class SquaredRelu(Block):
    """narrow(gain * relu(widen(x)) ** 2), with a bias on both projections."""

    name: str
    channels: int
    narrow_adaptable: bool = True

    def sites(self):
        split, shape = Split(self.channels), (self.channels, self.hidden_size)
        yield SiteSpec(f"{self.name}_widen", "linear", shape, True, split_outputs=split)
        yield SiteSpec(f"{self.name}_gain", "parameter", shape[:1], split_outputs=split)
        yield SiteSpec(
            f"{self.name}_narrow",
            "linear",
            shape[::-1],
            has_bias=True,
            split_inputs=split,
            adaptable=self.narrow_adaptable,
        )

    def workspace_width(self):
        return self.channels

    def load(self, loader):
        widen, narrow = (loader.linear(f"{self.name}_{role}") for role in ("widen", "narrow"))
        gain = loader.parameter(f"{self.name}_gain")
        return LoadedSquaredRelu(widen, gain, narrow, loader.buffer("wide", len(gain)))


@dataclass(frozen=True)
class LoadedSquaredRelu:
    widen: tuple
    gain: torch.Tensor
    narrow: tuple
    wide: torch.Tensor

    def run(self, ops, x, batch, cache, out):
        assert cache is None
        ops.project(x, self.widen, batch, self.wide)
        ops.call(lambda batch: self.wide[: len(batch)].relu_().square_().mul_(self.gain), batch)
        ops.project(self.wide, self.narrow, batch, out)


def squared_llama(config):
    """A Llama whose first feed-forward and second mixer are the new block."""
    spec = llama(config)
    first, second = spec.layers
    layers = (
        replace(first, feed_forward=SquaredRelu(HIDDEN, "ffn", 80)),
        replace(second, mixer=SquaredRelu(HIDDEN, "mix", CHANNELS, narrow_adaptable=False)),
    )
    names = {
        f"{name}_{role}": f"{module}.{role}"
        for name, module in (("ffn", "mlp"), ("mix", "self_attn"))
        for role in ("widen", "gain", "narrow")
    }
    return replace(spec, layers=layers, names=spec.names | in_layers(**names))


class TorchSquaredRelu(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.widen, self.narrow = nn.Linear(HIDDEN, channels), nn.Linear(channels, HIDDEN)
        self.gain = nn.Parameter(1 + torch.rand(channels))

    def forward(self, hidden_states, **attention_inputs):
        out = self.narrow(self.gain * self.widen(hidden_states).relu().square())
        return (out, None) if attention_inputs else out


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The family in torch. Its checkpoint is in `tmp_path / "base"`."""
    monkeypatch.setitem(table.FAMILIES, "squared_llama", squared_llama)
    monkeypatch.setitem(table.CONFIG_CLASSES, "squared_llama", "llama")
    base = tiny.make_base(tmp_path / "base")
    model = tiny.load_model(base)
    model.model.layers[0].mlp = TorchSquaredRelu(80)
    model.model.layers[1].self_attn = TorchSquaredRelu(CHANNELS)
    model.save_pretrained(base)
    tiny.edit_json(base / "config.json", model_type="squared_llama")
    return model


@torch.no_grad()
def train(folder, model, targets):
    options = LoraConfig(r=2, target_modules=targets, use_dora=True, bias="lora_only")
    model = get_peft_model(model, options).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder, model


@pytest.mark.parametrize("sizes", [(1, 1), (2, 1), (1, 2)], ids=["whole", "tensor", "pipeline"])
def test_a_new_block_runs_with_its_adapter_whole_and_cut_in_two(tmp_path, model, sizes):
    adapter = train(tmp_path / "adapter", copy.deepcopy(model), ["widen", "mlp.narrow", "q_proj"])
    cases = {"base": (None, model), "adapter": adapter}
    assert tiny.wrong_answers(tmp_path / "base", cases, parallelism=Parallelism(*sizes)) == {}


def test_a_site_that_is_not_adaptable_refuses_an_adapter(tmp_path, model):
    folder, _ = train(tmp_path / "adapter", model, ["self_attn.narrow"])
    with pytest.raises(AdapterError, match=r"self_attn\.narrow.* served only as the base's"):
        read_adapter(folder, BaseCheckpoint(tmp_path / "base"))


def test_a_new_blocks_split_bounds_the_tensor_ranks(tmp_path, model):
    with pytest.raises(ModelError, match=f"{CHANNELS} channels; the sizes from 1 to {CHANNELS}"):
        Parallelism(CHANNELS + 1).shard(BaseCheckpoint(tmp_path / "base").spec, 0)


def test_a_block_without_state_takes_no_kv_cache(tmp_path, model):
    shards = Parallelism(pipeline=2).shards(BaseCheckpoint(tmp_path / "base").spec)
    assert {shard.stage: len(shard.states()) for shard in shards} == {0: 1, 1: 0}


def test_a_checkpoint_without_a_new_blocks_parameter_is_refused(tmp_path, model):
    def without_gain(tensors):
        return {name: values for name, values in tensors.items() if "mlp.gain" not in name}

    tiny.edit_tensors(tmp_path / "base", without_gain, "model.safetensors")
    with pytest.raises(ModelError, match=r"lacks model\.layers\.0\.mlp\.gain,"):
        BaseCheckpoint(tmp_path / "base")
