"""Reads small text files however an editor saved them: UTF-8, 16 or 32, with a BOM or CRLF."""

import json
from pathlib import Path
from typing import Any


def read_text(path: Path, error: type[Exception]) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as cause:
        raise error(f"{path.name} cannot be read: {cause.strerror}.") from cause
    except UnicodeDecodeError as cause:
        raise error(
            f"{path.name} is not Unicode text (byte {cause.start}); save it as UTF-8."
        ) from cause


def read_json(path: Path, error: type[Exception]) -> dict[str, Any]:
    text = read_text(path, error)
    refuse_lfs_pointer(path, error)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise error(f"{path.name} is not valid JSON: {cause}.") from cause
    if not isinstance(value, dict):
        raise error(f"{path.name} must hold a JSON object.")
    return value


def refuse_lfs_pointer(path: Path, error: type[Exception]) -> None:
    with path.open("rb") as file:
        if b"version https://git-lfs" in file.read(32):
            raise error(
                f"{path.name} is a Git LFS pointer, not the file itself; run `git lfs pull`."
            )
