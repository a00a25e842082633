"""`lorafleet adapters`: registers, lists and removes the adapters of a running server."""

import json
import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from ...models.adapter.folder import adapter_files
from ...worker.sizes import size
from ..errors import CommandError, reason
from .client import Client, Upload, content_digest
from .terminal import LOCAL, AsJson, Key, Url, printable, table

commands = typer.Typer(help="Manage the adapters of a running server.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The adapter's name.")]
Activate = Annotated[
    bool, typer.Option(help="Otherwise a name that exists keeps its active version.")
]
Note = Annotated[str | None, typer.Option(help="A text to keep with the version.")]


@commands.command()
def add(
    name: Name,
    source: Annotated[
        str,
        typer.Argument(
            help="A folder, zip or tar on this machine, which is uploaded; or an `hf://` or "
            "`s3://` URL, or a folder under an `--adapter-root`, which the server reads."
        ),
    ],
    activate: Activate = True,
    note: Note = None,
    url: Url = LOCAL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Register SOURCE as NAME, or as its next version."""
    client, query = Client(url, key), _query(activate, note)
    local = os.path.expanduser(source)
    if os.path.exists(local):
        added = _upload(client, name, Path(local), query)
    else:
        try:
            added = _put(client, name, {"source": source}, query)
        except CommandError as error:
            if "://" in source:
                raise
            raise CommandError(f'"{source}" is not on this machine. {error}') from error
    _show_added(name, added, as_json)


@commands.command()
def blend(
    name: Name,
    parts: Annotated[
        list[str], typer.Argument(help="Adapters with their weights, as in `a=0.7 b@2=0.3`.")
    ],
    activate: Activate = True,
    note: Note = None,
    url: Url = LOCAL,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Register the weighted sum of plain LoRA adapters as NAME, or as its next version."""
    weights: dict[str, float] = {}
    for part in parts:
        adapter, _, weight = part.partition("=")
        try:
            weights[adapter] = weights.get(adapter, 0) + float(weight)
        except ValueError:
            raise CommandError(f'"{part}" must look like NAME=WEIGHT, as in a=0.7.') from None
    added = _put(Client(url, key), name, {"blend": weights}, _query(activate, note))
    _show_added(name, added, as_json)


def _query(activate: bool, note: str | None) -> dict[str, str]:
    query = {"activate": str(activate).lower()}
    if note is not None:
        query["note"] = note.encode(errors="replace").decode()
    return query


def _put(
    client: Client, name: str, fields: dict[str, Any], query: dict[str, str]
) -> dict[str, Any]:
    """Register an adapter with a JSON body, and return the server's reply."""
    body = json.dumps(fields).encode()
    return client.adapter("PUT", name, params=query, content=body, headers=content_digest([body]))


def _show_added(name: str, added: dict[str, Any], as_json: bool) -> None:
    for warning in added["warnings"]:
        typer.echo(f"Warning: {printable(warning)}", err=True)
    for number in added["dropped"]:
        typer.echo(f"Dropped {name}@{number}, by --keep-versions.", err=True)
    holds = ", ".join([size(added["bytes"]), *added["features"]])
    typer.echo(json.dumps(added) if as_json else f"Added {name}@{added['version']} ({holds}).")


def _upload(client: Client, name: str, path: Path, query: dict[str, str]) -> dict[str, Any]:
    """Send a local folder or archive with a progress bar, and return the server's reply."""
    try:
        upload = Upload.of_archive(path) if path.is_file() else Upload.of_files(adapter_files(path))
    except OSError as cause:
        raise CommandError(f"{path} cannot be read: {reason(cause)}.") from cause
    columns = "{task.description}", BarColumn(), DownloadColumn(True), TransferSpeedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task("Uploading", total=upload.size)

        def pieces() -> Iterator[bytes]:
            for piece in upload:
                yield piece
                progress.advance(task, len(piece))
            progress.update(task, description="Uploaded")

        headers = {"content-type": "application/x-tar", "content-length": str(upload.size)}
        headers |= content_digest(upload)
        return client.adapter("PUT", name, params=query, content=pieces(), headers=headers)


@commands.command("list")
def list_all(url: Url = LOCAL, key: Key = None, as_json: AsJson = False) -> None:
    """List every adapter, with its active version."""
    adapters = list(Client(url, key).adapters())
    if as_json:
        typer.echo(json.dumps(adapters))
        return
    rows = [("NAME", "VERSION", "SIZE", "PLACEMENT", "FEATURES", "TASK")]
    for adapter in adapters:
        name, version, task = adapter["name"], adapter["version"], adapter["task"]
        placement, features = _placement(adapter), ", ".join(adapter["features"])
        rows.append((name, version, size(adapter["bytes"]), placement, features, task))
    typer.echo(table(rows))


@commands.command()
def show(name: Name, url: Url = LOCAL, key: Key = None, as_json: AsJson = False) -> None:
    """Show an adapter and its versions."""
    adapter = Client(url, key).adapter("GET", name)
    if as_json:
        typer.echo(json.dumps(adapter))
        return
    facts = [
        ("Name:", adapter["name"]),
        ("Digest:", adapter["digest"]),
        ("Task:", adapter["task"]),
        ("Features:", ", ".join(adapter["features"])),
        ("Placement:", _placement(adapter)),
        ("Rolls back to:", adapter["rollback_version"] or "-"),
        *(("Warning:", warning) for warning in adapter["warnings"]),
    ]
    if adapter["last_load_error"]:
        facts.append(("Last load error:", adapter["last_load_error"]))
    typer.echo(table(facts))
    typer.echo()
    rows: list[tuple[str, ...]] = [("VERSION", "STATE", "ADDED", "SIZE", "SOURCE", "NOTE")]
    rows += (_version_row(version, adapter["version"]) for version in adapter["versions"])
    typer.echo(table(rows))


def _version_row(version: dict[str, Any], active_number: int) -> tuple[str, ...]:
    state = "-"
    if version["version"] == active_number:
        state = "active"
    elif version["staged"]:
        state = "staged"
    return (
        str(version["version"]),
        state,
        str(datetime.fromtimestamp(version["created"])),
        size(version["bytes"]),
        version["source"],
        version["note"] or "",
    )


@commands.command()
def rollback(
    name: Name,
    version: Annotated[
        int | None,
        typer.Argument(help="By default, the version that served before this one."),
    ] = None,
    url: Url = LOCAL,
    key: Key = None,
) -> None:
    """Return to the version that served before, or activate another."""
    body = {"rollback": True} if version is None else {"rollback_to": version}
    adapter = Client(url, key).adapter("PATCH", name, json=body)
    typer.echo(f"{name}@{adapter['version']} is active.")


@commands.command()
def remove(
    name: Annotated[str, typer.Argument(help="The adapter's name, or NAME@N for one version.")],
    url: Url = LOCAL,
    key: Key = None,
) -> None:
    """Delete an adapter with all its versions, or one version. Running requests finish."""
    Client(url, key).adapter("DELETE", name)
    typer.echo(f"Removed {name}.")


def _placement(adapter: dict[str, Any]) -> str:
    """An adapter's pin and `min_replicas`, as one cell of a table."""
    settings = ["pinned"] if adapter["pinned"] else []
    if adapter["min_replicas"]:
        settings.append(f"min_replicas={adapter['min_replicas']}")
    return ", ".join(settings) or "-"
