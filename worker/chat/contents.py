"""Renders a chat with each message's content in a form that its template shows.

A content is a text or a list of parts. Many templates know only one of the two, and given the other
they fail, print Python's spelling of a list, or silently write nothing. Some read only the first
part, and some differ by role. So a trial rendering, with a number in place of each text, tells
which messages come through. Those keep the form that the caller gave them, as in transformers.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from ...models.errors import RequestError
from ...models.text.template_process import Outline
from ...models.text.tokenizer import Message, TemplateRefusal

Render = Callable[..., Awaitable[str]]
"""Takes messages, and options that replace the chat's own."""
Form = Callable[[Message], Message]

_MARK = "7305{:07d}5037"  # Digits come through a change of case, and any escaping.
_SHOWN_MARK = re.compile(r"(?<!'text': ')7305\d{7}5037")  # Not within a part that Python printed.


async def render_all_text(messages: Sequence[Message], template: Outline, render: Render) -> str:
    """The prompt. Raises RequestError where the template would leave out a caller's text."""
    reads_parts = "text" in template.keys
    # A short text, such as a tool's "4", can be in the prompt by chance. So roles count too.
    knows_roles = {m["role"] for m in messages} <= {"user", "assistant", *template.values}
    if knows_roles and not reads_parts and not any(map(_has_parts, messages)):
        prompt = await render(messages)
        if _has_all_text(prompt, messages):
            return prompt
    trial = _Trial(messages, render)
    if not await trial.start():  # The real messages give the true reason.
        return await render(messages if reads_parts else list(map(_as_text, messages)))
    await trial.improve(_as_text)
    await trial.improve(_as_one_part)
    await trial.refuse_losses()
    if not reads_parts:
        trial.forms |= dict.fromkeys(trial.lost, _as_text)
    return await render(_in_forms(messages, trial.forms))


def text_of(message: Message) -> str:
    return "\n".join(_texts(message))


class _Trial:
    """A search for the form of each message, by renderings with marks in place of the texts."""

    def __init__(self, messages: Sequence[Message], render: Render) -> None:
        self._messages, self._render = messages, render
        self._marked, count = list[Message](), 0
        for message in messages:
            marks = [_MARK.format(count + n) for n in range(len(_texts(message)))]
            self._marked.append(_with_texts(message, marks))
            count += len(marks)
        self.forms: dict[int, Form] = {}
        """By their numbers, the messages that cannot stay as they were given."""
        self.lost: set[int] = set()
        """The messages of which some text is not shown in those forms."""

    async def start(self) -> bool:
        """Whether the template takes the chat at all, if need be with texts in place of parts."""
        with suppress(TemplateRefusal):
            self.lost = await self._lost_with({})
            return True
        with_parts = (n for n, message in enumerate(self._messages) if _has_parts(message))
        self.forms = dict.fromkeys(with_parts, _as_text)
        if self.forms:
            with suppress(TemplateRefusal):
                self.lost = await self._lost_with({})
                return True
        return False

    async def improve(self, form: Form) -> None:
        """Give that form to the lost messages that it brings back."""
        found = await self._found_with(form, self.lost)
        self.forms |= dict.fromkeys(found, form)
        self.lost -= found

    async def refuse_losses(self) -> None:
        """Refuse a text that is lost for its role, or for the media beside it.

        A template may still choose among turns, and shorten the model's own.
        """
        messages = self._messages
        lost = {n for n in self.lost if messages[n]["role"] != "assistant" and text_of(messages[n])}
        if with_media := [n for n in lost if _has_media(messages[n])]:
            raise RequestError(
                f"This model's chat template leaves out the text of messages[{min(with_media)}] "
                "beside its media. Send them in separate messages.",
                "messages",
            )
        others = [n for n in lost if messages[n]["role"] != "user"]
        if unknown := await self._found_with(_as_users, others):
            raise RequestError(
                f"This model's chat template leaves out messages[{min(unknown)}] because of its "
                "role. Put its text in a user message, or remove it.",
                "messages",
            )

    async def _found_with(self, form: Form, numbers: Collection[int]) -> set[int]:
        changes = {n: form for n in numbers if form(self._marked[n]) != self._marked[n]}
        if changes:
            with suppress(TemplateRefusal):
                return changes.keys() - await self._lost_with(changes)
        return set()

    async def _lost_with(self, changes: dict[int, Form]) -> set[int]:
        messages = _in_forms(self._marked, self.forms | changes)
        shown = set(_SHOWN_MARK.findall(await self._render(messages, continue_final_message=False)))
        return {n for n, marked in enumerate(self._marked) if not shown.issuperset(_texts(marked))}


def _has_all_text(prompt: str, messages: Sequence[Message]) -> bool:
    """Whether the callers' texts are there, in order."""
    position = 0
    for message in messages:
        if message["role"] != "assistant":
            text = text_of(message).strip()
            if (start := prompt.find(text, position)) < 0:
                return False
            position = start + len(text)
    return True


def _in_forms(messages: Sequence[Message], forms: dict[int, Form]) -> list[Message]:
    return [forms[n](message) if n in forms else message for n, message in enumerate(messages)]


def _as_text(message: Message) -> Message:
    if not _has_parts(message) or _has_media(message):
        return message
    return {**message, "content": text_of(message)}


def _as_one_part(message: Message) -> Message:
    """The message with all its text in its first text part."""
    if not _has_parts(message):
        return {**message, "content": [{"type": "text", "text": text_of(message)}]}
    parts = message["content"]
    first = next(n for n, part in enumerate(parts) if _is_text(part))
    media = (part for part in parts[first:] if not _is_text(part))
    joined = {**parts[first], "text": text_of(message)}
    return {**message, "content": [*parts[:first], joined, *media]}


def _as_users(message: Message) -> Message:
    return {**_as_text(message), "role": "user"}


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list | tuple)


def _has_media(message: Message) -> bool:
    return _has_parts(message) and not all(map(_is_text, message["content"]))


def _is_text(part: Any) -> bool:
    return bool(part["type"] == "text")


def _texts(message: Message) -> list[str]:
    if _has_parts(message):
        return [part["text"] for part in message["content"] if _is_text(part)]
    return [message["content"]] if message.get("content") else []


def _with_texts(message: Message, texts: list[str]) -> Message:
    if not _has_parts(message):
        return {**message, "content": texts[0]} if texts else message
    rest = iter(texts)
    parts = [
        {**part, "text": next(rest)} if _is_text(part) else part for part in message["content"]
    ]
    return {**message, "content": parts}
