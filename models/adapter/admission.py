"""The refusals that apply only at registration.

A replica reads a stored version with `read_adapter` alone. So a check that is added here keeps out
new adapters, and never takes a version that is already stored out of service.
"""

from pathlib import Path

from ..base import Base
from ..errors import AdapterError
from .config import read_config
from .folder import CONFIG_FILE
from .loader import Adapter, read_adapter


def read_new_adapter(folder: Path, base: Base) -> Adapter:
    """`read_adapter`, refusing also what it could read only by guessing."""
    if "lora_alpha" not in read_config(folder).model_fields_set:
        raise AdapterError(f"Its {CONFIG_FILE} has no lora_alpha, so its scale would be a guess.")
    return read_adapter(folder, base)
