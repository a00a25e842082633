"""The table of the PEFT methods that are served, and the reading of a config by its method."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import AdapterError
from ..config import declared_task, read_fields
from ..folder import is_from_mlx
from .adalora import AdaLora
from .alora import ActivatedLora
from .ia3 import IA3
from .ln_tuning import LnTuning
from .lora import Lora
from .method import Method
from .mlx import MlxLora
from .soft_prompt import PromptTuning, PTuning

METHODS: dict[str, type[Method]] = {
    "LORA": Lora,
    "ADALORA": AdaLora,
    "IA3": IA3,
    "LN_TUNING": LnTuning,
    "PROMPT_TUNING": PromptTuning,
    "P_TUNING": PTuning,
}
"""The methods by `peft_type`. Any other is refused."""


def method_of(fields: Mapping[str, Any]) -> type[Method] | None:
    """The method that the fields of an adapter_config.json name, or None if it is not served."""
    method = METHODS.get(str(fields.get("peft_type", "LORA")).upper())
    return ActivatedLora if method is Lora and fields.get("alora_invocation_tokens") else method


def read_config(folder: Path) -> Method:
    """Read the folder's config, and refuse a method or an option that is not served."""
    fields = read_fields(folder)
    if is_from_mlx(folder):
        return MlxLora.read(fields)
    method = method_of(fields)
    if method is None:
        raise AdapterError(
            f"Its peft_type is {fields['peft_type']}, and only these are served: "
            f"{', '.join(METHODS)}."
        )
    declared_task(fields)  # This refuses a task_type that is not served.
    for option in method.UNSERVED:
        if fields.get(option):
            raise AdapterError(f"It sets {option}, which changes the maths and is not implemented.")
    config = method.from_fields(fields)
    config.refuse_unserved(folder)
    return config
