"""LoRA and DoRA as mlx-lm saves them: a config of its own, and `adapters.safetensors`.

They differ from PEFT's in these ways:

- The config gives the scale itself, and no alpha.
- A linear layer's or an embedding's `lora_a` is [in, rank] and its `lora_b` [rank, out]. Those of a
  switch layer, which holds all experts, are [experts, rank, in] and [experts, out, rank].
- On a tied base, the embedding's pair acts on the head too.
- DoRA's magnitude is `m`. An embedding has one for each token, and not for each dimension.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from ...checkpoint.base import BaseCheckpoint
from ...checkpoint.textfiles import validate
from ...errors import AdapterError
from ...sites import Module
from ..config import Rank
from ..folder import CONFIG_FILE, MLX_WEIGHTS
from ..keys import Saved, Suffixes, group_by_module
from ..lowrank import read_pair, require_pair
from .method import Forms, Method

_SWITCH_LAYER = re.compile(
    r"(?P<block>.+?)\.(switch_mlp|experts|experts\.switch_glu)\.(?P<role>gate|up|down)_proj"
)
_STACK_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
"""The names under which the loader reads pairs that have the experts on their first axis."""
_IN_LAYER = re.compile(r".*?\blayers\.(?P<layer>\d{1,9})\.(?P<key>.+)")


class _Parameters(BaseModel, allow_inf_nan=False):
    """The `lora_parameters` of mlx-lm's config."""

    rank: Rank
    scale: float = Field(gt=-(2**31), lt=2**31)
    keys: list[str] | None = None
    alpha: Any = None


class _Arguments(BaseModel):
    """mlx-lm's config, which holds the arguments of its training command."""

    lora_parameters: dict[str, Any]
    num_layers: int = 0
    lora_layers: Any = None
    """What older releases called `num_layers`."""
    model: Any = None


class MlxLora(Method):
    """The config of an adapter from mlx-lm, in PEFT's terms."""

    SUFFIXES: ClassVar[Suffixes] = (("lora_a", "a"), ("lora_b", "b"), ("m", "magnitude"))

    num_layers: int = 0
    """How many of the last layers are adapted. Any number below 1 means all."""
    keys: list[str] | None = None
    """The adapted modules, by their full names or by those within a layer."""

    @staticmethod
    def read(fields: dict[str, Any]) -> "MlxLora":
        """Translate the fields of mlx-lm's config. Raises AdapterError."""
        kind = fields.get("fine_tune_type", "lora")
        if kind not in ("lora", "dora"):
            raise AdapterError(
                f'Its fine_tune_type is "{kind}", and of mlx-lm\'s only "lora" and "dora" are '
                "served. Merge a full fine-tune with mlx_lm.fuse, and serve that as a base."
            )
        if "lora_parameters" not in fields:
            raise AdapterError(
                f"It has mlx-lm's {MLX_WEIGHTS}, but its {CONFIG_FILE} has no lora_parameters. Use "
                "the config that mlx-lm saved with these weights."
            )
        arguments = validate(_Arguments, fields, CONFIG_FILE, AdapterError)
        where = f"lora_parameters in {CONFIG_FILE}"
        lora = validate(_Parameters, arguments.lora_parameters, where, AdapterError)
        if arguments.lora_layers is not None and lora.alpha not in (None, lora.rank):
            raise AdapterError(
                "It is from an old mlx-lm, some of whose releases multiplied the scale by alpha / "
                "rank, so its scale would be a guess. In lora_parameters, remove alpha and set "
                "scale to the factor that training used."
            )
        return MlxLora.model_construct(
            r=lora.rank,
            lora_alpha=lora.scale * lora.rank,
            use_dora=kind == "dora",
            base_model_name_or_path=arguments.model,
            num_layers=arguments.num_layers,
            keys=lora.keys,
        )

    def forms(self, tensors: Mapping[str, Tensor], base: BaseCheckpoint) -> Forms:
        site_map, modules = base.site_map, dict[str, Saved]()
        for saved in group_by_module(tensors, self.SUFFIXES):
            saved.allow_only("a", "b", "magnitude")
            self._require_named(saved, base)
            saved.is_foreign = True
            if switch := _SWITCH_LAYER.fullmatch(saved.name):
                saved.name = f"{switch['block']}.experts.{_STACK_NAMES[switch['role']]}"
                _as_stack(saved)
            else:
                _transpose(saved)
            twin = modules.setdefault(site_map.canonical(saved.name), saved)
            if twin is not saved:
                raise AdapterError(
                    f"{saved.any_key} and {twin.any_key} name one module in two ways."
                )
        for table in filter(None, (site_map.embedding, site_map.layer_embedding)):
            if table.name in modules and "magnitude" in modules[table.name].tensors:
                self._merge(modules[table.name], table, base)
        embedding, head = modules.get(site_map.embedding.name), site_map.head.name
        if embedding and base.tied and head not in modules:
            modules[head] = _as_head(embedding, head)
        return Forms(list(modules.values()))

    def _require_named(self, saved: Saved, base: BaseCheckpoint) -> None:
        """Refuse a pair on a module that the config leaves out, as mlx-lm does."""
        if self.keys is not None and saved.name in self.keys:
            return
        inner = _IN_LAYER.fullmatch(saved.name)
        if inner and 0 < self.num_layers < len(base.spec.layers) - int(inner["layer"]):
            field = "num_layers"
        elif self.keys is not None and not (inner and inner["key"] in self.keys):
            field = "keys"
        else:
            return
        raise AdapterError(
            f"It has a pair for {saved.name}, but {field} in its {CONFIG_FILE} leaves that module "
            "out. Use the config that mlx-lm saved with these weights."
        )

    def _merge(self, saved: Saved, table: Module, base: BaseCheckpoint) -> None:
        """Turn DoRA on an embedding into a whole table, since no form scales single tokens."""
        tokens, width = table.shape
        update = read_pair(saved, self, saved.name, width, tokens)
        magnitude = saved.expect("magnitude", tokens)
        assert update.a is not None and update.b is not None and magnitude is not None
        rows = base.weight(table).to(torch.float32, copy=True)
        rows.addmm_(update.a.T.float(), update.b.T.float(), alpha=update.scale)
        norms = rows.norm(dim=1)
        rows *= (magnitude / norms.where(norms > 0, 1))[:, None]
        saved.tensors, saved.keys = {"weight": rows}, {"weight": saved.keys["magnitude"]}


def _transpose(saved: Saved) -> None:
    a, b = require_pair(saved)
    assert a is not None and b is not None
    if a.ndim != 2 or b.ndim != 2:
        raise AdapterError(f"{saved.keys['a']} and its partner must be matrices.")
    saved.tensors |= {"a": a.T.contiguous(), "b": b.T.contiguous()}


def _as_stack(saved: Saved) -> None:
    """Give a switch layer's A its three axes. Older releases joined the first two."""
    a, b = require_pair(saved)
    assert a is not None and b is not None
    if a.ndim == 2 and len(a) % len(b) == 0:
        saved.tensors["a"] = a.unflatten(0, (len(b), -1))


def _as_head(embedding: Saved, name: str) -> Saved:
    """The change to a tied embedding, as the same change to the head."""
    tensors = dict(embedding.tensors)
    if "a" in tensors:
        tensors |= {"a": tensors["b"].T.contiguous(), "b": tensors["a"].T.contiguous()}
    return replace(embedding, name=name, tensors=tensors)
