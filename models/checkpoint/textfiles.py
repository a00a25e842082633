"""Reads a base's or an adapter's small text files, however an editor saved them.

Each function takes the class of error to raise, since the same file may be a base's or an
adapter's. Stored adapters are read with these functions too, so they may never accept less.
"""

import json
import re
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from pydantic import BaseModel

Model = TypeVar("Model", bound="BaseModel")

# Matches JSON's escaped backslash, a whole surrogate pair, or (captured) half of a pair.
_ESCAPES = re.compile(r"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F]..)")


def read_bytes(path: Path, error: type[Exception], size: int = -1) -> bytes:
    """The file's bytes, or the first `size` of them. A Git LFS pointer is refused."""
    try:
        with path.open("rb") as file:
            data = file.read(size)
    except OSError as cause:
        raise error(f"{path.name} cannot be read: {cause.strerror}.") from cause
    if b"version https://git-lfs" in data[:32]:
        raise error(f"{path.name} is a Git LFS pointer, not the file itself; run `git lfs pull`.")
    return data


def read_text(path: Path, error: type[Exception]) -> str:
    """The text of a file in UTF-8, 16 or 32, with any BOM and any kind of line ending."""
    data = read_bytes(path, error)
    try:
        return TextIOWrapper(BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as cause:
        raise error(
            f"{path.name} is not Unicode text (byte {cause.start}); save it as UTF-8."
        ) from cause


def read_json(path: Path, error: type[Exception]) -> dict[str, Any]:
    """The object in a JSON file."""
    value = read_json_value(path, error)
    if not isinstance(value, dict):
        raise error(f"{path.name} must hold a JSON object.")
    return value


def read_json_value(path: Path, error: type[Exception]) -> Any:
    """The value in a JSON file. A lone surrogate, which no reply could carry, becomes "?"."""
    text = _ESCAPES.sub(lambda escape: "?" if escape[1] else escape[0], read_text(path, error))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise error(f"{path.name} is not valid JSON: {cause}.") from cause


def validate(model: type[Model], fields: Any, file: str, error: type[Exception]) -> Model:
    """Check a file's fields against `model`. A number may be spelled 16, 16.0, 1.6e1 or "16"."""
    from pydantic import ValidationError  # `make gpu` runs a decoder on machines that lack it.

    try:
        return model.model_validate(fields)
    except ValidationError as cause:
        fault = cause.errors()[0]
        raise error(": ".join(map(str, (file, *fault["loc"][:1], fault["msg"]))) + ".") from cause


def refuse_lfs_pointer(path: Path, error: type[Exception]) -> None:
    """Raise `error` if the file cannot be read, or is only Git LFS's pointer to it."""
    read_bytes(path, error, 32)
