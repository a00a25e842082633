"""Activated LoRA (aLoRA), which acts only from the start of a prompt's last invocation on.

The invocation is a run of tokens, such as the header of the assistant's turn. The adapter's tensors
are plain LoRA's. Here the tokens before the invocation run on the base, without any part of the
adapter. PEFT holds back only the pairs of linear layers, so an adapter with more is refused. Pairs
on a tower's linear layers do nothing to a text, so such an adapter is served, for text alone.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import StrictInt

from ...checkpoint.base import BaseCheckpoint
from ...errors import AdapterError
from ...tasks.task import Task
from ..tables import table_names
from .lora import Lora
from .pissa import subtracting_init

if TYPE_CHECKING:
    from ..loader import Adapter

_SETS = "It sets alora_invocation_tokens"


class ActivatedLora(Lora):
    """The config of a LoRA adapter that sets `alora_invocation_tokens`."""

    FEATURE: ClassVar[str | None] = "alora"

    alora_invocation_tokens: list[StrictInt]

    @classmethod
    def complete_task(cls, task: Task, fields: Mapping[str, Any]) -> Task:
        return replace(task, invocation=tuple(cls.from_fields(fields).alora_invocation_tokens))

    def refuse_unserved(self, folder: Path) -> None:
        if "task_type" not in self.model_fields_set or self.task_type != "CAUSAL_LM":
            raise AdapterError(
                f"{_SETS}, and PEFT activates such an adapter only if its task_type is CAUSAL_LM. "
                "Under any other, or none, PEFT never applies its pairs."
            )
        if subtracting_init(self):
            raise AdapterError(
                f'{_SETS}, but its init_lora_weights of "{self.init_lora_weights}" changes the '
                "base before the invocation too. Train it with init_lora_weights=True."
            )
        super().refuse_unserved(folder)

    def refuse_on_base(self, adapter: "Adapter", base: BaseCheckpoint) -> None:
        """Refuse an adapter that has been read, if it cannot be activated as PEFT would do it."""
        invocation, size = self.alora_invocation_tokens, base.spec.vocab_size
        for change in _other_changes(adapter, base):
            raise AdapterError(
                f"{_SETS}, and has {change}. PEFT holds back only the pairs of linear layers until "
                "the invocation, so train an activated adapter with nothing else."
            )
        for token in invocation:
            if not 0 <= token < size:
                raise AdapterError(
                    f"Its alora_invocation_tokens have the id {token}, which is outside this "
                    f"base's vocabulary of {size}. It was made for another base."
                )
        if base.spec.tower and invocation[0] == base.spec.tower.placeholder:
            raise AdapterError(
                f"Its alora_invocation_tokens start with {invocation[0]}, which stands for a part "
                "of an image or clip. An adapter cannot be activated inside one."
            )

    def why_text_only(self, adapter: "Adapter") -> str:
        # In a tower, PEFT counts an image's patches as the activated tokens, or fails.
        if not adapter.tower:
            return ""
        return (
            "This activated adapter has trained pairs on the tower, where its invocation has no "
            "position, so it takes only text. For images or audio, train it on the decoder alone."
        )


def _other_changes(adapter: "Adapter", base: BaseCheckpoint) -> Iterator[str]:
    """Name what the adapter changes beside the pairs of linear layers and of the head."""
    weights, site_map = adapter.weights, base.site_map
    if adapter.task != "generate":
        yield "the task of a classifier or an embedder"
    has_rows = any(change.whole or len(change.row_ids) for change in weights.table_changes)
    if has_rows or weights.vocab_size != base.spec.vocab_size:
        yield "an embedding or head of its own (modules_to_save, trainable or added tokens)"
    if weights.expert_updates or adapter.config.target_parameters:
        yield "LoRA on experts or through target_parameters"
    for saved in adapter.modules:
        name = site_map.canonical(saved.name)
        if name.startswith(base.spec.unused):
            continue
        is_table = name in table_names(base)
        if "magnitude" in saved.tensors:
            yield f"DoRA (use_dora) in {saved.keys['magnitude']}"
        if "bias" in saved.tensors:
            yield f"the trained bias {saved.keys['bias']}"
        if "weight" in saved.tensors and not is_table:
            yield f"the whole weight {saved.keys['weight']} (modules_to_save)"
        if "a" in saved.tensors and is_table and name != site_map.head.name:
            yield f"LoRA on an embedding in {saved.keys['a']}"
