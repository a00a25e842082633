"""Where HTTP callers may register adapters from."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..models.adapter.files import adapter_files
from ..models.errors import AdapterError
from .errors import Forbidden, StartError
from .names import shorten


class Roots:
    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = [root.expanduser().resolve() for root in roots]
        for root in self._roots:
            if root.exists() and not root.is_dir():
                raise StartError(f"The adapter root {root} is not a folder.")

    def files(self, source: str) -> list[Path]:
        """The adapter's files. A relative source is looked for under each root."""
        if "://" in source:
            raise AdapterError(f'"{shorten(source)}" is a URL, and only folders are read.')
        try:
            places = [*(root / source for root in self._roots), Path(source)]
            inside = [place for place in places if self._holds(place)]
            if not inside:
                raise self._forbidden(source)
            files = adapter_files(next((place for place in inside if place.exists()), inside[0]))
        except (UnicodeError, OSError) as cause:
            raise AdapterError(f'"{shorten(source)}" cannot be read as a folder.') from cause
        for path in files:  # A link inside a root may lead out of it.
            if not self._holds(path):
                raise self._forbidden(str(path))
        return files

    def _holds(self, path: Path) -> bool:
        if "\0" in str(path):
            raise AdapterError("The source holds a NUL character.")
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(root) for root in self._roots)

    def _forbidden(self, source: str) -> Forbidden:
        if not self._roots:
            return Forbidden("Start the server with --adapter-root to register adapters over HTTP.")
        return Forbidden(f'"{shorten(source)}" lies outside every --adapter-root.')
