"""Records which base files a server started with, so that every replica serves the same ones.

The files may differ later or elsewhere: a hub branch moves, a folder is synced, or another node has
its own copy. A replica that loaded whatever it found would give different answers under the same
adapter name and version.
"""

import json
import socket
from dataclasses import astuple, dataclass
from pathlib import Path

from ...models.checkpoint.base import BaseCheckpoint
from ...models.checkpoint.files import has_weights
from ...models.checkpoint.fingerprint import Fingerprint, fingerprint_files, require_fingerprint
from ...models.checkpoint.hub import commit_of, locate_model
from ...models.errors import ModelError
from ...models.text.tokenizer import Tokenizers
from ..base_model import ServedModel, read_chat_template
from ..settings import Settings


@dataclass(frozen=True)
class BaseSnapshot:
    """Where the base was found at the start, and what its files held then."""

    folder: Path
    commit: str | None
    """The hub commit, or None if the model is a folder."""
    fingerprint: Fingerprint
    chat_template: str | None
    """The text of --chat-template."""

    @staticmethod
    def of(settings: Settings, base: BaseCheckpoint) -> "BaseSnapshot":
        commit = commit_of(settings.model, base.folder)
        template = read_chat_template(settings)
        return BaseSnapshot(base.folder, commit, fingerprint_files(base), template)

    def to_json(self) -> str:
        return json.dumps(astuple(self), default=str)

    @staticmethod
    def from_json(text: str) -> "BaseSnapshot":
        folder, *rest = json.loads(text)
        return BaseSnapshot(Path(folder), *rest)

    def open(self, settings: Settings) -> ServedModel:
        """Open this node's copy of the base. Raises ModelError if its files differ."""
        base = BaseCheckpoint(self._locate(settings.model))
        tokenizers = Tokenizers(base.folder, self.chat_template, base.modality)
        require_fingerprint(base, self.fingerprint)  # Last, so that it covers all that was read.
        return ServedModel(settings, base, tokenizers)

    def _locate(self, model: str) -> Path:
        if has_weights(self.folder):
            return self.folder
        if self.commit is None and not Path(model).expanduser().is_dir():
            raise ModelError(
                f"{socket.gethostname()} has no base model in {self.folder}; every node needs "
                "that folder."
            )
        return locate_model(model, self.commit)
