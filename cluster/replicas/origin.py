"""The base that a server started with. Every replica serves it, whenever and wherever it starts.

A hub branch moves, a folder is synced, and another node has its own copy. A replica that took what
it found would give other answers under the same adapter's name and version.
"""

import json
import socket
from collections.abc import Callable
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
from .agreement import Agreement


@dataclass(frozen=True)
class Origin:
    folder: Path
    commit: str | None
    """None unless the model is the hub's."""
    fingerprint: Fingerprint
    chat_template: str | None
    """The text of --chat-template."""

    @staticmethod
    def of(settings: Settings, base: BaseCheckpoint) -> "Origin":
        commit = commit_of(settings.model, base.folder)
        return Origin(base.folder, commit, fingerprint_files(base), read_chat_template(settings))

    @staticmethod
    def agreed(agreement: Agreement, resolve: Callable[[], "Origin"]) -> "Origin":
        """Under `serve deploy`, where the first replica to `resolve` the base decides for all."""
        if (text := agreement.find("origin")) is None:
            text = agreement.text("origin", json.dumps(astuple(resolve()), default=str))
        folder, *rest = json.loads(text)
        return Origin(Path(folder), *rest)

    def open(self, settings: Settings) -> ServedModel:
        """This node's copy of the base. Raises ModelError if it is another."""
        base = BaseCheckpoint(self._locate(settings.model))
        tokenizers = Tokenizers(base.folder, self.chat_template, base.medium)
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
