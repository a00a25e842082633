"""What a kind of media provides. The towers and their processors are transformers' own."""

import hashlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..errors import ModelError
from ..spec import TowerSpec
from ..textfiles import read_json
from .prompt import Item


class Medium(ABC):
    processor_key: str
    """Its settings' place in processor_config.json."""

    def __init__(self, spec: TowerSpec, folder: Path) -> None:
        self.spec = spec
        together, apart = folder / "processor_config.json", folder / "preprocessor_config.json"
        nested = read_json(together, ModelError) if together.exists() else {}
        fields = nested.get(self.processor_key) or read_json(apart, ModelError)
        try:
            self._processor = self._open_processor(fields)
        except Exception as cause:  # transformers' validators raise errors of their own.
            raise ModelError(
                f"The {spec.kind} processor's settings are invalid: {cause}"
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
