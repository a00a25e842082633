"""The table of the PEFT methods that are served, and the reading of a config by its method."""

from pathlib import Path

from ...checkpoint.textfiles import validate
from ...errors import AdapterError
from ..config import declared_task, read_fields
from ..folder import CONFIG_FILE, is_from_mlx
from .adalora import AdaLora
from .alora import ActivatedLora, is_activated
from .ia3 import IA3
from .ln_tuning import LnTuning
from .lora import Lora
from .method import Method
from .mlx import MlxLora
from .soft_prompt import SOFT_PROMPTS

METHODS: dict[str, type[Method]] = {
    "LORA": Lora,
    "ADALORA": AdaLora,
    "IA3": IA3,
    "LN_TUNING": LnTuning,
    **SOFT_PROMPTS,
}
"""The methods by `peft_type`. Any other is refused."""


def read_config(folder: Path) -> Method:
    """Read the folder's config, and refuse a method or an option that is not served."""
    fields = read_fields(folder)
    if is_from_mlx(folder):
        return MlxLora.read(fields)
    peft_type = fields.get("peft_type", "LORA")
    method = METHODS.get(str(peft_type).upper())
    if method is None:
        raise AdapterError(
            f"Its peft_type is {peft_type}, and only these are served: {', '.join(METHODS)}."
        )
    declared_task(fields)
    if is_activated(fields):
        method = ActivatedLora
    for option in method.UNSERVED:
        if fields.get(option):
            raise AdapterError(f"It sets {option}, which changes the maths and is not implemented.")
    known = {name: fields[name] for name in fields.keys() & method.read_names()}
    config = validate(method, known, CONFIG_FILE, AdapterError)
    config.refuse_unserved(folder)
    return config
