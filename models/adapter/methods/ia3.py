"""IA3, which trains a gain on each output of a linear layer, or on each of its inputs."""

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from ...checkpoint.base import BaseCheckpoint
from ...errors import AdapterError
from ..config import Pattern
from ..keys import ADAPTER_NAME, Field, Saved, Suffixes, group_by_module
from .method import IGNORED_BY_ALL, Forms, Method


class IA3(Method):
    """The config of an IA3 adapter."""

    FEATURE: ClassVar[str | None] = "ia3"
    SUFFIXES: ClassVar[Suffixes] = ((rf"ia3_l{ADAPTER_NAME}", "output_gain"),)
    IGNORED: ClassVar[Mapping[str, str]] = IGNORED_BY_ALL | {
        "fan_in_fan_out": "is overruled by the type of the layer"
    }

    feedforward_modules: str | list[str] | None = None
    """The modules whose gains are on their inputs. If it is unset, the tensors' shapes tell."""
    init_ia3_weights: bool = True

    @property
    def starts_at_random(self) -> bool:
        return not self.init_ia3_weights

    def forms(self, tensors: Mapping[str, Tensor], base: BaseCheckpoint) -> Forms:
        modules = group_by_module(tensors, self.SUFFIXES)
        for saved in modules:
            if "output_gain" not in saved.tensors:
                continue
            on_inputs = self._is_on_inputs(saved, base)
            gain, key = saved.tensors.pop("output_gain"), saved.keys.pop("output_gain")
            name: Field = "input_gain" if on_inputs else "output_gain"
            saved.tensors[name], saved.keys[name] = gain.flatten(), key
        return Forms(modules)

    def _is_on_inputs(self, saved: Saved, base: BaseCheckpoint) -> bool:
        """Whether the module's gain is on its inputs. Its shape and the config must agree."""
        shape, key = saved.tensors["output_gain"].shape, saved.keys["output_gain"]
        listed = any(map(self._is_feedforward, base.site_map.spellings(saved.name)))
        if len(shape) > 2:  # A convolution's gain has the same shape on either side.
            return listed
        if len(shape) != 2 or 1 not in shape:
            raise AdapterError(f"{key} has the shape {list(shape)}, and is not one row or column.")
        is_row = shape[1] > 1
        if self.feedforward_modules is not None and listed != is_row:
            raise AdapterError(
                f"{key} is a gain on the {'inputs' if is_row else 'outputs'} of its module, but "
                f"feedforward_modules {'lacks' if is_row else 'names'} that module. Use the config "
                "that was saved with these weights."
            )
        return is_row

    def _is_feedforward(self, module: str) -> bool:
        if self._pattern:
            return bool(self._pattern.fullmatch(module))
        return module.endswith(tuple(self.feedforward_modules or ()))

    @cached_property
    def _pattern(self) -> Pattern | None:
        names = self.feedforward_modules
        return Pattern(names) if isinstance(names, str) else None
