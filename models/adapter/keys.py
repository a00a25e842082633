"""Groups the tensors of an adapter's weights file by module, from their keys.

An adapter with a key of no known form is refused.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from ..errors import AdapterError

Field = Literal[
    "a", "b", "b_bias", "magnitude", "rows", "weight", "bias", "original_weight", "original_bias",
    "singular_values", "output_gain", "input_gain",
]  # fmt: skip
"""The kind of a saved tensor within its module.

It is LoRA's A or B, B's bias, DoRA's magnitude, the trained rows of an embedding or head, a whole
trained weight or bias, or the untrained original that PEFT kept beside one. It may also be a
factor on each rank of a pair, or on each output or input of a linear layer.
"""
Suffixes = tuple[tuple[str, Field], ...]
"""Regular expressions for the part of a key that follows the module's name, each with its field."""
ADAPTER_NAME = r"(\.default)?"
"""The adapter's name in PEFT, which some trainers leave in the keys."""

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIX = re.compile(r"^(module\.)?(base_model\.model\.)?")
# When modules_to_save names a whole block, PEFT's wrapper comes after the block's name in a key,
# and not after the name of each module in the block.
_OUTER_COPY = re.compile(
    rf"\.(original_module|modules_to_save{ADAPTER_NAME}+)(\..+)(\.weight|\.bias)$"
)
_WHOLE_SUFFIXES: Suffixes = (
    (r"original_module\.weight", "original_weight"),
    (r"original_module\.bias", "original_bias"),
    (rf"((token_adapter\.)?base_layer\.|modules_to_save{ADAPTER_NAME}\.)?weight", "weight"),
    (rf"(base_layer\.|modules_to_save{ADAPTER_NAME}\.)?bias", "bias"),
)
_CLAMPS = ("input_min", "input_max", "output_min", "output_max")
_BARE_NAMES = (
    *("scale", "per_expert_scale"),  # Of routers.
    *("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"),  # Of fused experts.
    *("A_log", "dt_bias"),  # Of delta nets.
    *("sinks", "layer_scalar"),
    *("mm_input_projection_weight", "position_embedding_table", "pos_embedding"),  # Of towers.
    *("std_bias", "std_scale", "per_dim_scale", *_CLAMPS),
)
# A parameter or buffer whose name has no `.weight`. PEFT may have wrapped its module.
_BARE_TENSOR = re.compile(
    rf"(\.base_layer|\.modules_to_save{ADAPTER_NAME}){{,2}}\.(?P<name>{'|'.join(_BARE_NAMES)})$"
)
# VeLoRA and MonteCLoRA save the state of their training beside plain pairs.
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)(\.|$)")
_FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass
class Saved:
    """The tensors that an adapter's file holds for one module."""

    name: str
    """The module's name, as the file and its config spell it."""
    tensors: dict[Field, Tensor] = field(default_factory=dict)
    keys: dict[Field, str] = field(default_factory=dict)
    """Each tensor's key in the file, for error messages."""
    is_foreign: bool = False
    """Whether the file has a name for the module that only its trainer knows, and not PEFT."""
    any_rank: bool = False
    """Whether the pair was worked out from the saved one, so that its rank is not the config's."""
    copied_in: str | None = None
    """The name of the target, this module or a parent, that the method trained a copy of."""

    @property
    def any_key(self) -> str:
        """A key by which an error message can name the module."""
        return next(iter(self.keys.values()))

    def expect(self, name: Field, *shape: int) -> Tensor | None:
        """The saved tensor called `name`, or None. Raises AdapterError if it has another shape."""
        tensor = self.tensors.get(name)
        if tensor is not None and tensor.shape != shape:
            raise AdapterError(
                f"It was made for another base: {self.keys[name]} has the shape "
                f"{list(tensor.shape)}, and this base needs {list(shape)}."
            )
        return tensor

    def allow_only(self, *names: Field) -> None:
        """Refuse the adapter if the module has a tensor of any other field."""
        for name in self.tensors.keys() - names:
            raise AdapterError(f"{self.keys[name]} has no meaning for this kind of module.")


def group_by_module(tensors: Mapping[str, Tensor], suffixes: Suffixes) -> list[Saved]:
    """Sort a file's tensors by module, and refuse an unknown key or unsound values.

    `suffixes` are those of the adapter's method. Whole weights and biases are always known.
    """
    patterns = [
        (re.compile(rf"(?P<module>.+?)\.({suffix})"), name)
        for suffix, name in (*suffixes, *_WHOLE_SUFFIXES)
    ]
    tensors = {key: tensor for key, tensor in tensors.items() if not _TRAINING_STATE.search(key)}
    modules: dict[str, Saved] = {}
    for key, tensor in tensors.items():
        check_values(key, tensor)
        module, name = _parse(key, patterns)
        saved = modules.setdefault(module, Saved(module))
        # PEFT saves a resized table under two keys.
        if name in saved.tensors and not torch.equal(saved.tensors[name], tensor):
            raise AdapterError(
                f"{key} and {saved.keys[name]} name the same weight, and they differ."
            )
        saved.tensors[name], saved.keys[name] = tensor, key
    for saved in modules.values():
        if "weight" in saved.tensors:  # A trained weight makes the originals obsolete.
            saved.tensors.pop("original_weight", None)
            saved.tensors.pop("original_bias", None)
    return list(modules.values())


def without_wrappers(name: str) -> str:
    """A name without the parts that torch.compile, FSDP and activation checkpointing add."""
    return _WRAPPERS.sub("", name)


def module_of(path: str) -> str:
    """The name of a module, from the part of a key that leads to it."""
    return _PREFIX.sub("", without_wrappers(path))


def _parse(key: str, patterns: list[tuple[re.Pattern[str], Field]]) -> tuple[str, Field]:
    """The module and the field that a key names."""
    path = _BARE_TENSOR.sub(r".\g<name>.weight", module_of(key))
    path = _OUTER_COPY.sub(r"\3.\1\4", path)
    for pattern, name in patterns:
        match = pattern.fullmatch(path)
        if match:
            return match["module"], name
    raise AdapterError(f"{key} is an unknown kind of tensor: its peft_type saves no such key.")


def check_values(key: str, tensor: Tensor) -> None:
    """Refuse a tensor that is empty, or holds anything but finite floats."""
    if tensor.dtype not in _FLOAT_TYPES:
        raise AdapterError(f"{key} has the type {tensor.dtype}, and only plain floats are read.")
    if key.endswith(_CLAMPS) and not tensor.isnan().any():  # One number, which may be infinite.
        return
    if tensor.numel() == 0 or tensor.ndim == 0:
        raise AdapterError(
            f"{key} is empty: its shape is {list(tensor.shape)}. "
            "A sharded trainer does this when it saves without gathering the weights."
        )
    if not all(abs(bound.item()) < 3.4e38 for bound in tensor.aminmax()):
        raise AdapterError(f"{key} holds values that are not finite (NaN or infinity).")
