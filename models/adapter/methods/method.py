"""The base class of PEFT's methods, and the forms that a method hands to the loader.

A method is a subclass of `Method` with a line in `table.py`. It names its keys and its config's
fields, and rewrites its tensors as forms that the loader already has. So nothing below the loader
knows which method an adapter was trained with.

Every field of the method's config class in PEFT is read (by the method, or by `Targets`), or listed
in `UNSERVED` or `IGNORED`. A test checks this against the installed PEFT. Other fields are dropped,
as PEFT drops them: `use_dora` means nothing in the config of a method that has no such field.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import Tensor

from ...checkpoint.base import BaseCheckpoint
from ...checkpoint.textfiles import validate
from ...errors import AdapterError
from ...tasks.task import Task
from ..config import AdapterConfig
from ..folder import CONFIG_FILE
from ..keys import Saved, Suffixes, group_by_module

if TYPE_CHECKING:
    from ..loader import Adapter

LORA_FIELDS = frozenset(
    {
        *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
        *("lora_bias", "ensure_weight_tying", "target_parameters", "trainable_token_indices"),
        "init_lora_weights",
    }
)
"""The fields of `AdapterConfig` that are LoRA's. Every method has the others."""
IGNORED_BY_ALL = {
    "inference_mode": "freezes the weights",
    "revision": "says where to fetch the base",
}


@dataclass(frozen=True)
class Forms:
    """An adapter's tensors in the forms that the loader reads."""

    modules: list[Saved]
    """The pairs, gains, biases, trained rows and whole weights, by module."""
    virtual_embeddings: Tensor | None = None
    """The inputs of the first layer that go before every prompt, [virtual tokens, hidden]."""


class Method(AdapterConfig):
    """An adapter's config under one PEFT method. A subclass declares the method's own fields."""

    FEATURE: ClassVar[str | None] = None
    """The method's name among an adapter's features, unless its forms say all that there is."""
    SUFFIXES: ClassVar[Suffixes] = ()
    """The endings of the method's own keys. Those of modules_to_save are read for every method."""
    FROM_LORA: ClassVar[frozenset[str]] = frozenset()
    """The fields of `LORA_FIELDS` that the method reads too. The others keep their defaults."""
    UNSERVED: ClassVar[tuple[str, ...]] = ()
    """The fields that change the maths in ways that are not implemented. Setting one is refused."""
    IGNORED: ClassVar[Mapping[str, str]] = IGNORED_BY_ALL
    """The fields that do not affect an adapter's answers, each with the reason."""

    @classmethod
    def read_names(cls) -> set[str]:
        """The names of the fields of adapter_config.json that the method reads."""
        return cls.model_fields.keys() - (LORA_FIELDS - cls.FROM_LORA)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """The config with those of these fields that the method reads. Raises AdapterError."""
        known = {name: fields[name] for name in fields.keys() & cls.read_names()}
        return validate(cls, known, CONFIG_FILE, AdapterError)

    @classmethod
    def complete_task(cls, task: Task, fields: Mapping[str, Any]) -> Task:
        """Add to an adapter's task what the front end must know of the method, if anything."""
        return task

    @property
    def starts_at_random(self) -> bool:
        """Whether PEFT would give random values to a target whose tensors the file lacks."""
        return False

    def refuse_unserved(self, folder: Path) -> None:
        """Refuse values of the fields that are not served. This needs no base."""

    def refuse_on_base(self, adapter: "Adapter", base: BaseCheckpoint) -> None:
        """Refuse, at registration, an adapter that has been read and that PEFT runs otherwise."""

    def why_text_only(self, adapter: "Adapter") -> str:
        """The reason why the adapter's weights keep it from taking media, or "" if they do not."""
        return ""

    def forms(self, tensors: Mapping[str, Tensor], base: BaseCheckpoint) -> Forms:
        """Turn the tensors of the adapter's file, by key, into forms. Raises AdapterError."""
        return Forms(group_by_module(tensors, self.SUFFIXES))
