"""Divides a source's files into two rounds, so that config.json is fetched only if it is read.

A config.json lies beside many adapters, and only a classifier or an embedder reads it. Beside any
other, it may be a link, too large, forbidden or uncached without harm.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import TypeVar

from ...models.adapter.folder import MODEL_CONFIG_FILE, stored_name
from ...models.adapter.tasks.reading import may_read_model_config

P = TypeVar("P", bound=PurePath)


def in_rounds(files: Sequence[P], target: Path) -> Iterator[list[P]]:
    """Yield all chosen files but config.json, and then that one if the adapter may read it.

    The caller copies each round into `target` before it asks for the next.
    """
    config = [path for path in files if stored_name(path) == MODEL_CONFIG_FILE]
    yield [path for path in files if path not in config]
    if config and may_read_model_config(target):
        yield config
