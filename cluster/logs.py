"""The log on standard error, as text or as JSON. A record may carry `fields`."""

import json
import logging
import re
import sys
from datetime import UTC, datetime
from typing import Any, Literal

_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = f"lorafleet: {super().format(record)}"
        if (fields := getattr(record, "fields", None)) is None:
            return line
        pairs = ({"time": _time(record)} | fields).items()
        return " ".join([line, *(f"{name}={_quoted(v)}" for name, v in pairs if v is not None)])


def _quoted(value: object) -> str:
    """A caller's request id must not pass for other fields, or for another line."""
    text = str(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(text)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {"time": _time(record), "level": record.levelname.lower()}
        return json.dumps(
            line | {"message": super().format(record)} | vars(record).get("fields", {})
        )


def configure(form: Literal["text", "json"]) -> None:
    handler = logging.StreamHandler(sys.__stderr__)  # Serve may have put a buffer in its place.
    handler.setFormatter(_Json() if form == "json" else _Text())
    for name, level in (("lorafleet", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


def include_libraries() -> None:
    """Their warnings take the same form. Call it once their imports have added their handlers."""
    (handler,) = logging.getLogger("lorafleet").handlers
    logging.lastResort = handler
    logging.captureWarnings(True)
    for name in ("huggingface_hub", "transformers", "py.warnings"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
