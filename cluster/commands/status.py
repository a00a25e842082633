"""`lorafleet status`: the replicas of a running server, and what sits in their slots."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ...models.limits import LIMITS
from ..errors import CommandError
from .client import Client
from .terminal import LOCAL, AsJson, Key, Url, table

_REFRESH_SECONDS = 1


def status(
    url: Url = LOCAL,
    key: Key = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh it until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the replicas of a running server, and their slots."""
    client = Client(url, key)

    def read() -> str:
        cluster = client.call("GET", "v1/cluster", timeout=LIMITS.process.status_command_seconds)
        return json.dumps(cluster) if as_json else _tables(cluster["replicas"])

    if not watch:
        typer.echo(read())
        return
    with suppress(KeyboardInterrupt):
        _watch(read, end="" if as_json else "\n")


def _watch(read: Callable[[], str], end: str) -> None:
    """Show the result of `read()` every second, and keep going after errors.

    A terminal is redrawn in place. In a pipe, each result is printed after the last, followed by
    `end`.
    """
    console = Console()
    with ExitStack() as stack:
        live = stack.enter_context(Live(auto_refresh=False)) if console.is_terminal else None
        while True:
            try:
                text, failed = read(), False
            except CommandError as error:
                text, failed = str(error), True
            if live:
                live.update(Text(text), refresh=True)
            else:
                typer.echo(text + end, err=failed)
            time.sleep(_REFRESH_SECONDS)


def _tables(replicas: list[dict[str, Any]]) -> str:
    """A table of the replicas and, if any slot is taken, one of the adapters in slots."""
    if not replicas:
        return "No replica is ready."
    head = "REPLICA", "NODE", "KERNELS", "RUNNING", "WAITING", "KV", "SLOTS", "CACHED", "EVICTIONS"
    tables = [table([head, *map(_row, replicas)])]
    slots = []
    for replica in replicas:
        for adapter in sorted(replica["adapters"], key=lambda adapter: adapter["name"]):
            if adapter["tier"] == "device":
                state = "in use" if adapter["in_use"] else "idle"
                slots.append((replica["id"], f"{adapter['name']}@{adapter['version']}", state))
    if slots:
        tables.append(table([("REPLICA", "ADAPTER", "SLOT"), *slots]))
    return "\n\n".join(tables)


def _row(replica: dict[str, Any]) -> tuple[object, ...]:
    pages, slots = replica["pages"], replica["slots"]
    return (
        replica["id"],
        replica["node"][:8],
        replica["kernels"],
        replica["running"],
        replica["waiting"],
        f"{pages['used'] / pages['total']:.0%}",
        f"{slots['used']}/{slots['total']}",
        len(replica["adapters"]),
        replica["evictions"],
    )
