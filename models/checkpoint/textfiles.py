"""Reads small text files however an editor saved them: UTF-8, 16 or 32, with a BOM or CRLF."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

Model = TypeVar("Model", bound=BaseModel)


def read_bytes(path: Path, error: type[Exception], size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(size)
    except OSError as cause:
        raise error(f"{path.name} cannot be read: {cause.strerror}.") from cause
    if b"version https://git-lfs" in data[:32]:
        raise error(f"{path.name} is a Git LFS pointer, not the file itself; run `git lfs pull`.")
    return data


def read_text(path: Path, error: type[Exception]) -> str:
    data = read_bytes(path, error)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as cause:
        raise error(
            f"{path.name} is not Unicode text (byte {cause.start}); save it as UTF-8."
        ) from cause


def read_json(path: Path, error: type[Exception]) -> dict[str, Any]:
    text = read_text(path, error)
    try:
        # An escape can spell a lone surrogate, which no message or reply could carry.
        value = json.loads(
            json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
        )
    except (ValueError, RecursionError) as cause:
        raise error(f"{path.name} is not valid JSON: {cause}.") from cause
    if not isinstance(value, dict):
        raise error(f"{path.name} must hold a JSON object.")
    return value


def validate(model: type[Model], fields: Any, file: str, error: type[Exception]) -> Model:
    """Numbers may be spelled as 16, 16.0, 1.6e1 or "16"."""
    try:
        return model.model_validate(fields)
    except ValidationError as cause:
        fault = cause.errors()[0]
        raise error(": ".join(map(str, (file, *fault["loc"][:1], fault["msg"]))) + ".") from cause


def refuse_lfs_pointer(path: Path, error: type[Exception]) -> None:
    read_bytes(path, error, 32)
