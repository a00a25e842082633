"""Converts a message's content parts for chat templates, and reads their media files."""

import asyncio
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ....models.errors import RequestError
from ....models.limits import LIMITS
from ....models.spec import MediaKind
from ...budget import Share
from ...names import shorten
from ..media import Downloads, from_base64, from_data_url, is_data_url

Content = str | list[Any]
"""A message's content as the caller sent it: a text, or parts that have not been checked."""

# A media part's type is also the name of the field that holds its source. audio_url is vLLM's.
_MEDIA_KINDS: Mapping[str, MediaKind] = {
    "image_url": "image",
    "input_audio": "audio",
    "audio_url": "audio",
}
# The field that holds the text, for each type of text part.
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


async def read_files(
    contents: Iterable[Content], kind: MediaKind | None, hosts: Collection[str], memory: Share
) -> tuple[bytes, ...]:
    """The files of the media parts in order, decoded from base64 or downloaded from `hosts`.

    `kind` is what the model takes beside text. Any other part is refused before a file is read.
    """
    parts = [part for content in contents for part in _media_parts(content, kind)]
    if len(parts) > LIMITS.media.parts:
        message = (
            f"The messages have {len(parts)} media parts, and the most is {LIMITS.media.parts}."
        )
        raise RequestError(message, "messages")
    downloads, files = Downloads(hosts, memory), list[bytes]()
    for number, part in enumerate(parts, 1):
        try:
            files.append(await _file(part, downloads))
        except RequestError as error:
            raise RequestError(f"Media part {number}: {error}", "messages") from error
    return tuple(files)


def template_content(content: Content) -> Any:
    """Convert a message's content to the form that transformers' chat templates expect.

    `read_files` must have checked the content first.
    """
    if isinstance(content, str):
        return content
    return [_template_part(part) for part in content]


def part_text(part: Any) -> str | None:
    """The text of a text part, which may be a bare string. None for any other part."""
    if isinstance(part, dict) and _type_of(part) in _TEXT_FIELDS:
        part = part.get(_TEXT_FIELDS[part["type"]])
    return part if isinstance(part, str) else None


def _type_of(part: Any) -> str:
    return str(part.get("type") if isinstance(part, dict) else None)


def _media_parts(content: Content, kind: MediaKind | None) -> list[dict[str, Any]]:
    """The parts that are not text. Raises RequestError unless all are media of that kind."""
    if isinstance(content, str):
        return []
    parts = [part for part in content if part_text(part) is None]
    for name in map(_type_of, parts):
        if name in _TEXT_FIELDS:
            message = f"A content part of type {name} needs a {_TEXT_FIELDS[name]}."
            raise RequestError(message, "messages")
        if not kind or _MEDIA_KINDS.get(name) != kind:
            model = f"a model that takes only text and {kind} parts" if kind else "a text model"
            message = f'A content part of type "{shorten(name)}" was sent to {model}.'
            raise RequestError(message, "messages")
    return parts


def _template_part(part: Any) -> dict[str, Any]:
    """Convert one content part for a chat template, without its media URL or data.

    Null fields are dropped too, since a template would treat them as present.
    """
    given = part if isinstance(part, dict) else {}
    fields = {name: value for name, value in given.items() if value is not None}
    text = part_text(part)
    if text is not None:
        return fields | {"type": "text", "text": text}
    kind = _MEDIA_KINDS[part["type"]]
    fields.pop(part["type"], None)
    return fields | {"type": kind, kind: "", f"{kind}_url": ""}  # Templates test any one of these.


async def _file(part: dict[str, Any], downloads: Downloads) -> bytes:
    """The bytes of one media part, which count toward the request's memory."""
    holder = part.get(part["type"])
    field = "data" if part["type"] == "input_audio" else "url"
    source = holder.get(field) if isinstance(holder, dict) else holder
    if not isinstance(source, str):
        raise RequestError(f"It needs a text in {part['type']}.{field}.")
    if field == "url" and not is_data_url(source):
        return await downloads.get(source)
    data = await asyncio.to_thread(from_data_url if is_data_url(source) else from_base64, source)
    downloads.count(len(data))
    return data
