"""LN tuning, which trains copies of its target modules, as modules_to_save does.

The targets are norms by default, but PEFT copies any module, or a whole block.
"""

import re
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from ...checkpoint.base import BaseCheckpoint
from ...errors import AdapterError
from ..keys import ADAPTER_NAME, group_by_module, module_of
from .method import Forms, Method

_COPY = re.compile(rf"\.ln_tuning_layers{ADAPTER_NAME}(?=\.)")


class LnTuning(Method):
    """The config of an LN tuning adapter."""

    FEATURE: ClassVar[str | None] = "ln_tuning"

    def forms(self, tensors: Mapping[str, Tensor], base: BaseCheckpoint) -> Forms:
        targets = {key: key[: copy.start()] for key in tensors if (copy := _COPY.search(key))}
        # Beside the copy of an embedding or a head, PEFT saves the untrained original.
        originals = {f"{target}.base_layer.weight" for target in targets.values()}
        keys = {_COPY.sub(".modules_to_save", key): key for key in tensors if key not in originals}
        modules = group_by_module({new: tensors[key] for new, key in keys.items()}, self.SUFFIXES)
        for saved in modules:
            saved.keys = {name: keys[new] for name, new in saved.keys.items()}
            if saved.any_key in targets:
                saved.copied_in = module_of(targets[saved.any_key])
                _refuse_wrapped_convolution(saved.copied_in, base)
        return Forms(modules)


def _refuse_wrapped_convolution(target: str, base: BaseCheckpoint) -> None:
    module = base.site_map.modules.get(base.site_map.canonical(target))
    if module and module.kind == "convolution":
        raise AdapterError(
            f"It targets {target}, whose original weight transformers reads directly, so the copy "
            "took no part in training. Remove it, or train the convolution with modules_to_save."
        )
