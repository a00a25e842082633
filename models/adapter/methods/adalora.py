"""AdaLoRA, whose update is B @ (E * A), with a singular value in E for each rank.

Training prunes ranks by zeroing their singular values, and records those that it keeps in
`rank_pattern`. PEFT saves only the kept ranks, which may be none. The scale stays that of the
starting rank. Each module becomes a plain pair, with E multiplied into B.
"""

import re
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from ...checkpoint.base import BaseCheckpoint
from ...errors import AdapterError
from ..config import Rank
from ..keys import ADAPTER_NAME, Saved, Suffixes, group_by_module, module_of
from .lora import Lora
from .method import Forms, Method

_FACTOR = re.compile(rf"\.lora_[ABE]{ADAPTER_NAME}$")
_RANK_EPSILON = 1e-5  # PEFT adds this to the rank by which it divides.
_SCHEDULE = ("target_r", "tinit", "tfinal", "deltaT", "beta1", "beta2", "total_step")


class AdaLora(Method):
    """The config of an AdaLoRA adapter. It has all of LoRA's fields, and PEFT uses few of them."""

    FEATURE: ClassVar[str | None] = "adalora"
    SUFFIXES: ClassVar[Suffixes] = (
        (rf"lora_A{ADAPTER_NAME}", "a"),
        (rf"lora_B{ADAPTER_NAME}", "b"),
        (rf"lora_E{ADAPTER_NAME}", "singular_values"),
        (rf"token_adapter\.trainable_tokens_delta{ADAPTER_NAME}", "rows"),
    )
    FROM_LORA: ClassVar[frozenset[str]] = frozenset(
        {
            *("lora_alpha", "rank_pattern", "init_lora_weights"),
            *("ensure_weight_tying", "trainable_token_indices"),
        }
    )
    UNSERVED: ClassVar[tuple[str, ...]] = tuple(
        sorted({*Lora.UNSERVED, "alora_invocation_tokens", "use_dora", "target_parameters"})
    )
    IGNORED: ClassVar[Mapping[str, str]] = {
        **Lora.IGNORED,
        **dict.fromkeys((*_SCHEDULE, "orth_reg_weight"), "acts only in training"),
        **dict.fromkeys(("r", "alpha_pattern", "use_rslora", "lora_bias"), "acts only in LoRA"),
    }

    init_r: Rank = 12
    rank_pattern: dict[str, list[bool]] = {}  # type: ignore[assignment]
    """Which of its starting ranks each module has kept, by the name of the module's E."""

    @property
    def starts_at_random(self) -> bool:
        return not self.init_lora_weights

    def scale(self, module: str) -> float:
        """The scale, which is alpha over the starting rank.

        Without a positive alpha, PEFT takes the module's rank, which `_to_pair` multiplies into B.
        """
        return (self.lora_alpha if self.lora_alpha > 0 else 1) / (self.init_r + _RANK_EPSILON)

    def forms(self, tensors: Mapping[str, Tensor], base: BaseCheckpoint) -> Forms:
        def canonical(key: str) -> str:
            return base.site_map.canonical(module_of(_FACTOR.sub("", key)))

        ranks = {canonical(key): sum(kept) for key, kept in self.rank_pattern.items()}
        # Any other empty tensor is one that a sharded trainer did not gather.
        held = {
            key: tensor
            for key, tensor in tensors.items()
            if tensor.numel() or not _FACTOR.search(key) or ranks.get(canonical(key)) != 0
        }
        modules = group_by_module(held, self.SUFFIXES) if held or not tensors else []
        for saved in modules:
            self._to_pair(saved, ranks.get(base.site_map.canonical(saved.name), self.init_r))
        return Forms(modules)

    def _to_pair(self, saved: Saved, lora_rank: int) -> None:
        """Check the module's three factors, if it has any, and multiply E into B."""
        factors = [saved.tensors.get(name) for name in ("a", "singular_values", "b")]
        if all(factor is None for factor in factors):
            return
        a, values, b = factors
        if a is None or values is None or b is None:
            missing = "lora_A" if a is None else "lora_B" if b is None else "lora_E"
            raise AdapterError(f"{saved.any_key} is incomplete: its module has no {missing}.")
        if not a.shape[:-1] == b.shape[1:] == (lora_rank,) or values.shape != (lora_rank, 1):
            raise AdapterError(
                f"Its init_r and rank_pattern give {saved.name} the rank {lora_rank}, but its "
                f"lora_A, lora_E and lora_B have the shapes {list(a.shape)}, {list(values.shape)} "
                f"and {list(b.shape)}."
            )
        del saved.tensors["singular_values"]
        alpha = 1 if self.lora_alpha > 0 else lora_rank  # `scale` has a positive alpha already.
        saved.tensors["b"] = b.float() * values.float().T * alpha
        saved.any_rank = True
