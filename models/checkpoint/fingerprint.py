"""The fingerprint by which the processes of one server know that they have the same base.

It covers the files as they are, and is never stored. `Base.fingerprint`, which stores hold, is
far looser: it must stay the same when a base is quantized or saved again.
"""

import hashlib
import socket
from collections.abc import Mapping

from ..adapter.folder import TEXT_FILES, TOOL_TEMPLATE_FILES
from ..errors import ModelError
from .base import BaseCheckpoint

Fingerprint = Mapping[str, str]
"""A digest of each file that decides the base's answers, by its name."""

_CONFIGS = ("config.json", "quantize_config.json")


def fingerprint_files(base: BaseCheckpoint) -> Fingerprint:
    """From here on, `base` also refuses to read from a file whose weights have been replaced."""
    digests = dict(base.checkpoint.digests)
    for name in (*_CONFIGS, *TEXT_FILES, *TOOL_TEMPLATE_FILES):
        path = base.folder / name
        try:
            if path.is_file():
                digests[name] = hashlib.sha256(path.read_bytes()).hexdigest()
        except OSError as cause:
            raise ModelError(
                f"The model's file {path} cannot be read: {cause.strerror}."
            ) from cause
    return digests


def require_fingerprint(base: BaseCheckpoint, wanted: Fingerprint) -> None:
    """Raise ModelError unless `base` is the one that the server started with."""
    found = fingerprint_files(base)
    if changed := sorted({name for name, _ in found.items() ^ wanted.items()}):
        more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
        raise ModelError(
            f"{base.folder} on {socket.gethostname()} holds another base model than the server "
            f"started with: its fingerprint differs in {changed[0]}{more}. Put the first files "
            "back, or give every node the new ones and start the server again."
        )
