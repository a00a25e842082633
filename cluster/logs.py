"""Sets up logging to standard error, as text or as JSON.

A log record may carry a `fields` dictionary, whose items are added to its line.
"""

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
    """Formats a record as its message, followed by its fields as NAME=VALUE."""

    def format(self, record: logging.LogRecord) -> str:
        line = f"lorafleet: {super().format(record)}"
        fields = getattr(record, "fields", None)
        if fields is None:
            return line
        for name, value in ({"time": _time(record)} | fields).items():
            if value is not None:
                line += f" {name}={_quoted(value)}"
        return line


def _quoted(value: object) -> str:
    """Format a field's value, in JSON quotes unless all of its characters are plain.

    Unquoted, a caller's text such as a request id could forge other fields or another line.
    """
    text = str(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(text)


class _Json(logging.Formatter):
    """Formats a record as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {"time": _time(record), "level": record.levelname.lower()}
        return json.dumps(
            line | {"message": super().format(record)} | vars(record).get("fields", {})
        )


def configure(form: Literal["text", "json"]) -> None:
    """Send lorafleet's and uvicorn's log to standard error, in that form."""
    handler = logging.StreamHandler(sys.__stderr__)  # Serve may have put a buffer in its place.
    handler.setFormatter(_Json() if form == "json" else _Text())
    for name, level in (("lorafleet", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


def include_libraries() -> None:
    """Send other libraries' warnings through lorafleet's log handler.

    Call this after importing the libraries, since their imports add handlers of their own.
    """
    (handler,) = logging.getLogger("lorafleet").handlers
    logging.lastResort = handler
    logging.captureWarnings(True)
    for name in ("huggingface_hub", "transformers", "py.warnings"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
