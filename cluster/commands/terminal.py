"""What the commands that talk to a running server share: their options, and their tables."""

from collections.abc import Sequence
from typing import Annotated

import typer

from ..settings import SECRETS

LOCAL = "http://127.0.0.1:8000"
Url = Annotated[str, typer.Option(envvar="LORAFLEET_URL", help="The server.")]
Key = Annotated[
    str | None,
    typer.Option(
        "--api-key",
        "--admin-key",
        envvar=[SECRETS["admin_key"], SECRETS["api_key"]],
        help="A key of the server's.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def table(rows: Sequence[Sequence[object]]) -> str:
    """Format rows as aligned columns.

    Rich's tables are not used, since they truncate names in a pipe, and are slow for 100,000 rows.
    """
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: str) -> str:
    """Escape control characters, since sources and warnings quote other people's text."""
    return text if text.isprintable() else repr(text)
