"""What a kind of media provides. The towers and their processors are transformers' own."""

import hashlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from torch import Tensor, nn

from ..errors import ModelError
from ..spec import TowerSpec
from ..textfiles import read_json, validate
from .prompt import Item


class Medium(ABC):
    processor_key: str
    """Its settings' place in processor_config.json."""
    processor_fields: type[BaseModel]
    """Their types. transformers checks none, and fails or gives NaN only when a file comes."""

    def __init__(self, spec: TowerSpec, folder: Path) -> None:
        self.spec = spec
        together, apart = folder / "processor_config.json", folder / "preprocessor_config.json"
        nested = read_json(together, ModelError) if together.exists() else {}
        file = together if nested.get(self.processor_key) else apart
        saved = nested.get(self.processor_key) or read_json(apart, ModelError)
        fields = validate(self.processor_fields, saved, file.name, ModelError)
        try:
            self._processor = self._open_processor(fields.model_dump(exclude_none=True))
        except Exception as cause:  # transformers' validators raise errors of their own.
            raise ModelError(
                f"The {spec.kind} processor's settings in {file.name} are invalid: {cause}"
            ) from cause

    @abstractmethod
    def _open_processor(self, fields: dict[str, Any]) -> Any: ...

    @abstractmethod
    def network(self) -> nn.ModuleDict:
        """The tower and the projector, under our names for their weights."""

    @abstractmethod
    def inspect(self, data: bytes, most_tokens: int | None) -> Item:
        """Decode a file, to measure it. A larger image is scaled down to `most_tokens`."""

    @abstractmethod
    def embed(self, network: nn.ModuleDict, item: Item) -> Tensor:
        """[item.tokens, hidden]."""

    def chat_template(self, tokenizers: str | None) -> str | None:
        """Given the tokenizer's, where the folder has no file for one."""
        return tokenizers


def make_item(data: bytes, tokens: int, grid: tuple[int, int] | None = None) -> Item:
    return Item(hashlib.sha256(data).hexdigest(), data, tokens, grid)
