"""The interface that each kind of media, image or audio, implements.

The towers and their processors are transformers' own. A Modality is a kind of tower with one
processor: the base's, or one that an adapter saved. An item remembers the Modality that measured
it, and its digest covers that processor's settings. So no cache confuses the results of two
processors for the same file.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from weakref import WeakValueDictionary

from torch import Tensor, nn

from ..adapter.folder import PROCESSOR_FILES
from ..checkpoint.textfiles import read_json, validate
from ..errors import AdapterError, ModelError, RequestError
from ..spec import TowerSpec
from .placeholders import Item

if TYPE_CHECKING:
    from pydantic import BaseModel


class SavedProcessor(NamedTuple):
    """A processor's settings as they were saved, with the name of their file."""

    file: str
    fields: Any


class Modality(ABC):
    """A kind of media with one processor's settings. It counts a file's tokens, and embeds it."""

    processor_keys: tuple[str, ...]
    """The keys under which processor_config.json may hold the processor's settings."""
    processor_fields: "type[BaseModel]"
    """A pydantic model that validates the processor settings that are used.

    transformers checks none of them, and would fail or give NaN only on the first file.
    """
    processor_classes: tuple[str, ...]
    """The names under which transformers has saved this processor."""
    scales_down = False
    """Whether `inspect` can make a file take fewer tokens."""
    refusal: str | None = None
    """Why an adapter takes no media although its base does, or None."""

    def __init__(self, spec: TowerSpec, saved: SavedProcessor, base: Self | None = None) -> None:
        """Open the saved processor. For an adapter's processor, `base` is the base's Modality."""
        self.spec, self._saved, self._base = spec, saved, base
        error = AdapterError if base else ModelError
        fields = validate(self.processor_fields, saved.fields, saved.file, error)
        try:
            self._processor = self._open_processor(fields.model_dump(exclude_none=True))
        except Exception as cause:  # transformers' validators raise errors of their own.
            raise error(
                f"The {spec.kind} processor's settings in {saved.file} are invalid: {cause}"
            ) from cause
        self._settings = json.dumps(self._effective_settings(), sort_keys=True)
        self._shared = WeakValueDictionary[str, Self]({self._settings: self})

    def __reduce__(self) -> tuple[type[Self], tuple[TowerSpec, SavedProcessor, Self | None]]:
        """Pickle only the saved settings, so that a request with media is plain data."""
        return type(self), (self.spec, self._saved, self._base)

    @classmethod
    def for_base(cls, spec: TowerSpec, folder: Path) -> Self:
        """The Modality with the processor that is saved in the base's folder."""
        saved = cls._read_processor(folder, ModelError)
        if saved is None:
            files = " nor ".join(PROCESSOR_FILES)
            raise ModelError(f"The {spec.kind} processor's settings are in neither {files}.")
        modality = cls(spec, saved)
        try:
            if spec.optional:  # Otherwise the base starts all the same, and its text is served.
                modality._require_fit()
        except Misfit as cause:
            message = f"The processor in {saved.file} does not fit the tower: {cause}."
            raise ModelError(message) from cause
        return modality

    def for_adapter(self, folder: Path) -> Self:
        """The Modality for an adapter's requests: `self`, unless it saved another processor.

        If that cannot be used, this raises AdapterError. Under an optional tower the adapter still
        serves text, and the result has a `refusal`.
        """
        try:
            return self._with_processor(folder)
        except AdapterError as error:
            if not self.spec.optional:
                raise
            refusing = type(self)(self.spec, self._saved, self)
            refusing.refusal = f"This adapter takes only text. {error}"
            return refusing

    def _with_processor(self, folder: Path) -> Self:
        saved = self._read_processor(folder, AdapterError)
        if saved is None:
            return self
        try:
            self._require_known_class(saved.fields)
            adapted = type(self)(self.spec, saved, self)
            known = self._shared.get(adapted._settings)
            if known:
                return known
            adapted._require_fit()
        except Misfit as cause:
            raise AdapterError(
                f"The processor in its {saved.file} does not fit this base: {cause}. Save the "
                "processor that it was trained with, or remove the file to use the base's."
            ) from cause
        return self._shared.setdefault(adapted._settings, adapted)

    @classmethod
    def _read_processor(cls, folder: Path, error: type[Exception]) -> SavedProcessor | None:
        """The folder's processor settings, if it has any.

        As in transformers, nested settings come first, and one file never completes the other.
        """
        together, apart = (folder / name for name in PROCESSOR_FILES)
        nested = read_json(together, error) if together.is_file() else {}
        for key in cls.processor_keys:
            if nested.get(key):
                return SavedProcessor(together.name, nested[key])
        return SavedProcessor(apart.name, read_json(apart, error)) if apart.is_file() else None

    def _require_known_class(self, fields: Any) -> None:
        for key in ("image_processor_type", "feature_extractor_type"):
            name = fields.get(key) if isinstance(fields, dict) else None
            if name and str(name).removesuffix("Fast") not in self.processor_classes:
                raise Misfit(f"its {key} is {name!s:.80}, not {self.processor_classes[0]}")

    def _item(self, data: bytes, tokens: int, grid: tuple[int, int] | None = None) -> Item:
        digest = hashlib.sha256(self._settings.encode())
        digest.update(data)
        return Item(digest.hexdigest(), data, self, tokens, grid)

    @abstractmethod
    def _open_processor(self, fields: dict[str, Any]) -> Any: ...

    @abstractmethod
    def _effective_settings(self) -> Mapping[str, Any]:
        """The settings that decide the tower's inputs, normalized and with defaults filled in."""

    @abstractmethod
    def _require_fit(self) -> None:
        """Raise Misfit unless the tower can take what this processor makes."""

    @abstractmethod
    def network(self) -> nn.ModuleDict:
        """Build the tower and the projector, under the canonical names of their weights."""

    @abstractmethod
    def _measure(self, data: bytes, most_tokens: int | None) -> Item: ...

    @property
    def token_bytes(self) -> int:
        """The size of the tower's output for one token."""
        hidden_size: int = self.spec.config.get_text_config().hidden_size
        return 4 * hidden_size * (1 + self.spec.deep_layers)

    def activation_bytes(self, item: Item) -> int:
        """Estimate the most memory that `embed` holds at a time. By default, only its output."""
        return item.tokens * self.token_bytes

    def inspect(self, data: bytes, most_tokens: int | None) -> Item:
        """Decode a file, and return it as an `Item` with its number of tokens.

        An image that would take more than `most_tokens` is scaled down.
        """
        if self.refusal:
            raise RequestError(self.refusal)
        return self._measure(data, most_tokens)

    @abstractmethod
    def embed(self, network: nn.ModuleDict, item: Item) -> Tensor:
        """Run the item through `network`. Returns what `Span.embeddings` holds."""

    def frame(self, prompt: str, pieces: Callable[[Sequence[int]], list[str]]) -> str:
        """Add to a chat's text what the family's processor writes around each placeholder.

        `pieces` spells token ids. This works on the text, as added line breaks may merge with their
        neighbours into other tokens. Most chat templates write all of it themselves.
        """
        return prompt

    def chat_template(self, from_tokenizer: str | None) -> str | None:
        """The chat template for a base that has no template file.

        By default it is the tokenizer's.
        """
        return from_tokenizer


class Misfit(Exception):
    """A processor cannot feed the base's tower. The message says why."""
