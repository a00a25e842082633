"""Finds the chat templates among a base's or an adapter's files."""

from pathlib import Path
from typing import Any, NamedTuple

from ..adapter.folder import PROCESSOR_FILES, TEMPLATE_FILES, TOOL_TEMPLATE_FILES
from ..checkpoint.textfiles import read_json, read_text


class Templates(NamedTuple):
    """A model's chat templates, by the names that transformers gives them."""

    default: str | None = None
    tool_use: str | None = None


class _Source(NamedTuple):
    """A file that may hold chat templates: as its text if it is Jinja, or else in a JSON field."""

    name: str
    needs_processor: bool = False


# As in transformers, the first of these files that has a template replaces all the templates of
# tokenizer_config.json.
_SOURCES = (
    _Source(PROCESSOR_FILES[0], needs_processor=True),  # Early processors kept templates here.
    *map(_Source, TEMPLATE_FILES),
)


def read_templates(
    folder: Path, configured: Templates, has_processor: bool, error: type[Exception]
) -> Templates:
    """Read a folder's chat templates. Its template files override `configured`.

    `configured` holds the templates from the folder's tokenizer_config.json.
    """
    templates = configured
    for source in _SOURCES:
        path = folder / source.name
        if not path.is_file() or (source.needs_processor and not has_processor):
            continue
        if path.suffix == ".jinja":
            templates = Templates(read_text(path, error))
            break
        saved = read_json(path, error).get("chat_template")
        if saved:
            templates = parse_templates(saved, source.name, error)
            break
    for name in TOOL_TEMPLATE_FILES:
        if (folder / name).is_file():
            return templates._replace(tool_use=read_text(folder / name, error))
    return templates


def parse_templates(saved: Any, file: str, error: type[Exception]) -> Templates:
    """The templates in a `chat_template` field, which holds one, or several by name."""
    named = saved if isinstance(saved, dict) else {"default": saved}
    templates = Templates(*map(named.get, Templates._fields))
    if not all(isinstance(template, str | None) for template in templates):
        raise error(f"{file}: chat_template must be text.")
    return templates
