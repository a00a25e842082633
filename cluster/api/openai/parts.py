"""A chat message's content parts, as chat templates expect them, and the files that they carry."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ....models.errors import RequestError
from ....models.spec import MediaKind
from ....worker.frontend.job import Chat, Job
from ...budget import Share
from ...names import shorten
from ..media import Downloads, from_base64, from_data_url, is_data_url

MAX_MEDIA_PARTS = 32

# A part's type is also the field that holds its source. The last is vLLM's.
_KINDS: Mapping[str, MediaKind] = {
    "image_url": "image",
    "input_audio": "audio",
    "audio_url": "audio",
}
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


async def with_media(
    job: Job, kind: MediaKind | None, hosts: Collection[str], memory: Share
) -> Job:
    """`kind` is what the model takes beside text."""
    if not isinstance(chat := job.prompts[0], Chat):
        return job
    parts: list[dict[str, Any]] = []
    messages = tuple(
        {**each, "content": _content(each["content"], kind, parts)} for each in chat.messages
    )
    if len(parts) > MAX_MEDIA_PARTS:
        message = f"The messages have {len(parts)} media parts, and the most is {MAX_MEDIA_PARTS}."
        raise RequestError(message, "messages")
    downloads, files = Downloads(hosts, memory), list[bytes]()
    for part in parts:
        try:
            files.append(await _file(part, downloads))
        except RequestError as error:
            raise RequestError(f"Media part {len(files) + 1}: {error}", "messages") from error
    return replace(job, prompts=(replace(chat, messages=messages),), media=tuple(files))


def part_text(part: Any) -> str | None:
    if isinstance(part, dict) and (field := _TEXT_FIELDS.get(str(part.get("type")))):
        part = part.get(field)
    return part if isinstance(part, str) else None


def _content(content: str | list[Any], kind: MediaKind | None, found: list[dict[str, Any]]) -> Any:
    """The content with its parts in transformers' form. Media's sources are moved to `found`."""
    if isinstance(content, str) or not content:
        return content or ""
    parts = []
    for part in content:
        name = str(part.get("type") if isinstance(part, dict) else None)
        if (text := part_text(part)) is not None:
            parts.append(_own_fields(part) | {"type": "text", "text": text})
        elif name in _TEXT_FIELDS:
            message = f"A content part of type {name} needs a {_TEXT_FIELDS[name]}."
            raise RequestError(message, "messages")
        elif kind and _KINDS.get(name) == kind:
            found.append(part)
            signs = {"type": kind, kind: "", f"{kind}_url": ""}  # Templates test any one.
            parts.append(_own_fields(part, dropped=name) | signs)
        else:
            model = f"a model that takes only text and {kind} parts" if kind else "a text model"
            message = f'A content part of type "{shorten(name)}" was sent to {model}.'
            raise RequestError(message, "messages")
    return parts


def _own_fields(part: Any, dropped: str = "") -> dict[str, Any]:
    """A part's fields but for nulls, which a template would take for present."""
    fields = part if isinstance(part, dict) else {}
    return {key: value for key, value in fields.items() if value is not None and key != dropped}


async def _file(part: dict[str, Any], downloads: Downloads) -> bytes:
    holder, field = part.get(part["type"]), "data" if part["type"] == "input_audio" else "url"
    source = holder.get(field) if isinstance(holder, dict) else holder
    if not isinstance(source, str):
        raise RequestError(f"It needs a text in {part['type']}.{field}.")
    if field == "url" and not is_data_url(source):
        return await downloads.get(source)
    data = await asyncio.to_thread(from_data_url if is_data_url(source) else from_base64, source)
    downloads.count(len(data))
    return data
