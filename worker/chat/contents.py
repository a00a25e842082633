"""Renders a chat with each message's content in a form that its template shows.

A message's content is a text or a list of parts. Many templates know only one of the two, and given
the other they fail, print Python's spelling of a list, or silently write nothing. Some read only
the first part, and some differ by role. So a trial rendering, with a unique number (a *mark*) in
place of each text, tells which messages reach the prompt. Those messages keep the form that the
caller gave them, as in transformers, and the others are tried in other forms.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from ...models.errors import RequestError
from ...models.text.template_process import Outline
from ...models.text.tokenizer import Message, TemplateRefusal

Render = Callable[..., Awaitable[str]]
"""A function that renders messages with the chat's template.

Its keyword arguments override the chat's own template options.
"""
Form = Callable[[Message], Message]
"""A function that rewrites a message's content into a shape that some templates need."""

# A mark stands for one text in a trial. Digits survive a change of case, and any escaping.
_MARK = "7305{:07d}5037"
_SHOWN_MARK = re.compile(r"(?<!'text': ')7305\d{7}5037")  # Not within a part that Python printed.


async def render_all_text(messages: Sequence[Message], outline: Outline, render: Render) -> str:
    """Render the messages. Raises RequestError if the template would drop a caller's text."""
    reads_parts = "text" in outline.keys
    # Most chats are plain texts, and need no trial if they all show in the prompt. A short text,
    # such as a tool's "4", can show by chance, so the template must know every role too.
    roles = {message["role"] for message in messages}
    knows_roles = roles <= {"user", "assistant", *outline.values}
    if knows_roles and not reads_parts and not any(map(_has_parts, messages)):
        prompt = await render(messages)
        if _has_all_text(prompt, messages):
            return prompt

    trial = _Trial(messages, render)
    # The template refuses the chat. Rendering the real texts makes it raise its own error.
    if not await trial.start():
        return await render(messages if reads_parts else list(map(_as_text, messages)))
    await trial.try_form(_as_text)
    await trial.try_form(_as_one_part)
    await trial.refuse_losses()
    if not reads_parts:
        trial.forms |= dict.fromkeys(trial.lost, _as_text)
    return await render(_in_forms(messages, trial.forms))


def text_of(message: Message) -> str:
    """All the text of a message, with line breaks between its parts."""
    return "\n".join(_texts(message))


class _Trial:
    """A search for the form of content in which the template shows each message.

    The search renders the chat with a unique number, a *mark*, in place of each text. A message is
    *lost* if one of its marks does not show in the rendering. Messages are known by their indices.
    """

    def __init__(self, messages: Sequence[Message], render: Render) -> None:
        self._messages, self._render = messages, render
        self._marked: list[Message] = []
        numbers = count()
        for message in messages:
            marks = [_MARK.format(next(numbers)) for _ in _texts(message)]
            self._marked.append(_with_texts(message, marks))
        self.forms: dict[int, Form] = {}
        """The rewrite chosen for each message that the template cannot show as it was given."""
        self.lost: set[int] = set()
        """The indices of the messages whose text the template still drops, despite `forms`."""

    async def start(self) -> bool:
        """Make the first trial rendering, and return whether the template accepts the chat.

        If the template refuses lists of parts, the chat is tried again with plain texts.
        """
        with suppress(TemplateRefusal):
            self.lost = await self._lost_with({})
            return True
        with_parts = (index for index, message in enumerate(self._messages) if _has_parts(message))
        self.forms = dict.fromkeys(with_parts, _as_text)
        if self.forms:
            with suppress(TemplateRefusal):
                self.lost = await self._lost_with({})
                return True
        return False

    async def try_form(self, form: Form) -> None:
        """Try `form` on the messages that the template drops, and keep it where it helps."""
        found = await self._found_with(form, self.lost)
        self.forms |= dict.fromkeys(found, form)
        self.lost -= found

    async def refuse_losses(self) -> None:
        """Raise RequestError if the template drops a text for its role, or for media beside it.

        Other losses are the template's own choice: it may show only some turns, and shorten the
        model's earlier answers.
        """
        lost = {index: self._messages[index] for index in self.lost}
        from_callers = {
            index: message
            for index, message in lost.items()
            if message["role"] != "assistant" and text_of(message)
        }
        with_media = [index for index, message in from_callers.items() if _has_media(message)]
        if with_media:
            raise RequestError(
                f"This model's chat template leaves out the text of messages[{min(with_media)}] "
                "beside its media. Send them in separate messages.",
                "messages",
            )
        other_roles = [index for index in from_callers if lost[index]["role"] != "user"]
        shown_as_users = await self._found_with(_as_user_message, other_roles)
        if shown_as_users:
            raise RequestError(
                f"This model's chat template leaves out messages[{min(shown_as_users)}] because of "
                "its role. Put its text in a user message, or remove it.",
                "messages",
            )

    async def _found_with(self, form: Form, indices: Collection[int]) -> set[int]:
        """The messages among `indices` that the template shows once `form` has rewritten them."""
        changed = {index for index in indices if form(self._marked[index]) != self._marked[index]}
        if changed:
            with suppress(TemplateRefusal):
                return changed - await self._lost_with(dict.fromkeys(changed, form))
        return set()

    async def _lost_with(self, changes: dict[int, Form]) -> set[int]:
        """Render with `changes` on top of `forms`, and return the messages that are dropped."""
        messages = _in_forms(self._marked, self.forms | changes)
        shown = set(_SHOWN_MARK.findall(await self._render(messages, continue_final_message=False)))
        marks = map(_texts, self._marked)
        return {index for index, wanted in enumerate(marks) if not shown.issuperset(wanted)}


def _has_all_text(prompt: str, messages: Sequence[Message]) -> bool:
    """Whether the prompt holds the text of every message but the assistant's, in order."""
    position = 0
    for message in messages:
        if message["role"] != "assistant":
            text = text_of(message).strip()
            start = prompt.find(text, position)
            if start < 0:
                return False
            position = start + len(text)
    return True


def _in_forms(messages: Sequence[Message], forms: dict[int, Form]) -> list[Message]:
    changed = list(messages)
    for index, form in forms.items():
        changed[index] = form(messages[index])
    return changed


def _as_text(message: Message) -> Message:
    """The message with one text in place of its parts, unless some of them are media."""
    if not _has_parts(message) or _has_media(message):
        return message
    return {**message, "content": text_of(message)}


def _as_one_part(message: Message) -> Message:
    """The message with all its text in its first text part."""
    if not _has_parts(message):
        return {**message, "content": [{"type": "text", "text": text_of(message)}]}
    parts = message["content"]
    first = next(index for index, part in enumerate(parts) if _is_text(part))
    media = (part for part in parts[first:] if not _is_text(part))
    joined = {**parts[first], "text": text_of(message)}
    return {**message, "content": [*parts[:first], joined, *media]}


def _as_user_message(message: Message) -> Message:
    return {**_as_text(message), "role": "user"}


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list | tuple)


def _has_media(message: Message) -> bool:
    return _has_parts(message) and not all(map(_is_text, message["content"]))


def _is_text(part: Any) -> bool:
    return bool(part["type"] == "text")


def _texts(message: Message) -> list[str]:
    """A message's texts: one for each text part, or else its content if that is not empty."""
    if _has_parts(message):
        return [part["text"] for part in message["content"] if _is_text(part)]
    return [message["content"]] if message.get("content") else []


def _with_texts(message: Message, texts: list[str]) -> Message:
    """The message with these texts in place of those that `_texts` returns."""
    if not _has_parts(message):
        return {**message, "content": texts[0]} if texts else message
    rest = iter(texts)
    parts = [
        {**part, "text": next(rest)} if _is_text(part) else part for part in message["content"]
    ]
    return {**message, "content": parts}
