"""The `lorafleet` command. Heavy imports wait until a command needs them."""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from ..models.errors import AdapterError, ModelError
from . import logs
from .commands.adapters import commands as adapter_commands
from .commands.status import status
from .errors import CommandError, StartError, first_fault
from .settings import SECRETS, Settings, take_secrets
from .start import ray_environment
from .start.signals import exit_on_stop_signals, ignore_hangups

logger = logging.getLogger(__name__)

cli = typer.Typer(
    help="Serve thousands of fine-tunes of one base model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
cli.add_typer(adapter_commands, name="adapters")
cli.command()(status)

Command = Callable[..., None]


def _with_settings(*names: str) -> Callable[[Command], Command]:
    """A decorator that registers a command, and adds the named `Settings` fields as its flags.

    The command takes MODEL first, then its own parameters, and then those flags.
    """

    def parameter(name: str) -> inspect.Parameter:
        field = Settings.model_fields[name]
        declare: Any = typer.Argument if field.is_required() else typer.Option
        kind = str | None if name in SECRETS else field.annotation
        flags = [f"--{name.replace('_', '-')}"] if field.annotation is bool else []  # No --no-...
        return inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if field.is_required() else field.default,
            annotation=Annotated[kind, declare(*flags, help=field.description)],
        )

    def decorate(command: Command) -> Command:
        declared = inspect.signature(command).parameters.values()
        keywords = [given for given in declared if given.kind == given.KEYWORD_ONLY]
        parameters = [parameter("model"), *keywords, *map(parameter, names)]
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {given.name: given.annotation for given in parameters}
        return cli.command()(command)

    return decorate


@contextmanager
def _one_sentence_errors() -> Iterator[None]:
    """Turn a failure that the user can mend into one line of the log, and exit with 1."""
    try:
        yield
    except ValidationError as error:
        field, fault = first_fault(error)
        logger.error("%s", f"--{field.replace('_', '-')}: {fault}" if field else fault)
        sys.exit(1)
    except (StartError, CommandError, ModelError, AdapterError) as error:
        logger.error("%s", error)
        sys.exit(1)


@_with_settings(*(name for name in Settings.model_fields if name != "model"))
def serve(**fields: Any) -> None:
    """Serve MODEL and its adapters until SIGINT or SIGTERM."""
    ignore_hangups()
    logs.configure(fields["log_format"])
    if fields["log_format"] == "json" or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    settings = Settings(**fields).with_secrets(take_secrets())
    exit_on_stop_signals()
    if settings.ray_address:
        ray_environment.configure_joined(settings.ray_address)
    else:
        ray_environment.configure_private()
    from .start.launch import run  # Not earlier: Ray reads its variables when it is imported.

    logs.include_libraries()
    run(settings)


@_with_settings("revision", "dtype")
def check(
    *, adapter: Annotated[Path, typer.Argument(help="The adapter's folder.")], **fields: Any
) -> None:
    """Say what ADAPTER holds and the memory that it takes, or exit 1 with why MODEL refuses it."""
    settings = Settings(**fields)
    from .commands.check import verdict

    typer.echo(verdict(settings, adapter))


def main() -> None:
    logs.configure("text")
    with _one_sentence_errors():
        cli()
