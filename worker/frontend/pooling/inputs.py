"""Turns the prompts of a pooling job into the tokens that its adapter was trained on.

A folder that sentence-transformers saved has `TextRules`, and a text takes the steps of that
library's `encode` and `predict`:

1. The chosen prompt goes before the text, or before the query of a pair.
2. If the rules have a message format, the prompt is a system message instead, and all goes through
   the chat template: a text as a user's turn, and a pair with the roles `query` and `document`.
3. The text is tokenized, and cut to the maximum length. The special tokens that the tokenizer adds
   are kept, and so are the tokens with which the template closes a chat.

Any other adapter has the default rules, which leave only transformers' `tokenizer(text)` and
`tokenizer(query, document)`. Token ids take no step but the truncation that the caller asks for.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from ....models.errors import RequestError
from ....models.limits import LIMITS
from ....models.media.placeholders import Item, expand
from ....models.tasks.pooled import PooledRange
from ....models.tasks.task import Task
from ....models.text.tokenizer import Message, Tokenizer
from ...chat.contents import text_of
from ...chat.messages import Chat, normalize
from ...chat.template import overloaded_on_timeout, render_chat
from ..job import Job, Pooling, Prompt, TextPair, TokenIds
from .truncation import common_ending, truncate

Role = Literal["query", "document"] | None
"""What a text is to an embedder that scores it."""

_FILLERS = ("0", "1 2 3 4")
"""Two texts that end in different tokens, so that only a template's ending is common to them."""
_MOST_TOKENS_PER_CHARACTER = 4


@dataclass(frozen=True)
class Input:
    """One prompt of a pooling job, with its adapter's prompt and template applied."""

    content: str | TextPair | TokenIds
    max_length: int | None
    add_special_tokens: bool = False
    prefix: str = ""
    """The adapter's prompt, if a plain text starts with it."""
    filled_chats: tuple[str, ...] = ()
    """The chat rendered with each of `_FILLERS`, if truncation must keep its ending."""


class InputReader:
    """Renders and tokenizes the prompts of one pooling job."""

    def __init__(self, job: Job, tokenizer: Tokenizer, room: int) -> None:
        """`room` is the most tokens that the engine takes in one of this adapter's prompts."""
        assert job.pooling is not None
        _require_options(job, job.pooling, tokenizer.task)
        self._job, self._pooling, self._tokenizer = job, job.pooling, tokenizer
        self._task, self._rules = tokenizer.task, tokenizer.task.text
        wanted = job.options.truncate_prompt_tokens
        self._wanted_length = room if wanted == -1 else wanted
        self._filled_chats: dict[str, tuple[str, ...]] = {}

    async def render(self, prompts: Sequence[Prompt]) -> dict[int, Input]:
        """The input for each of the job's `prompts` that has no result yet, by its index."""
        inputs, characters = {}, 0
        for index, prompt in enumerate(prompts):
            if index in self._job.progress:
                continue
            with self._job.naming_prompt(index):
                inputs[index] = await self._input(prompt, self._role(index))
            characters += sum(map(len, texts_of([inputs[index].content])))
            if characters > (most := LIMITS.request.input_characters):
                raise RequestError(
                    f"The inputs must have at most {most} characters together, with the adapter's "
                    "prompt and any query counted for each. Send fewer at once.",
                    self._job.prompt_field,
                )
        return inputs

    @property
    def shortens_texts(self) -> bool:
        """Whether `shorten_texts` has anything to do."""
        return bool(self._pooling.max_tokens_per_query or self._pooling.max_tokens_per_doc)

    def shorten_texts(self) -> list[Prompt]:
        """The job's prompts, cut to `max_tokens_per_query` and `max_tokens_per_doc`."""
        most = {
            "query": self._pooling.max_tokens_per_query,
            "document": self._pooling.max_tokens_per_doc,
        }

        @cache  # One query goes with many documents.
        def shortened(text: str, role: str) -> str:
            count = most[role]
            return text if count is None else self._tokenizer.first_tokens(text, count)

        prompts: list[Prompt] = []
        for index, prompt in enumerate(self._job.prompts):
            if isinstance(prompt, TextPair):
                query = shortened(prompt.query, "query")
                prompts.append(TextPair(query, shortened(prompt.document, "document")))
            elif isinstance(prompt, str) and (role := self._role(index)):
                prompts.append(shortened(prompt, role))
            else:
                prompts.append(prompt)
        return prompts

    def encode(self, given: Input, items: Sequence[Item]) -> TokenIds:
        """The input's tokens, cut to its maximum length. `items` are the media of a chat."""
        content = given.content
        if isinstance(content, tuple):
            return self._cut_plainly(content, given.max_length)
        if items:
            assert isinstance(content, str)
            return self._encode_with_media(content, given, items)
        texts = content if isinstance(content, str) else (content.query, content.document)
        encoding = self._tokenizer.encoding(texts, given.add_special_tokens, self._rules.lower_case)
        if given.max_length is None or len(encoding) < given.max_length:
            return tuple(encoding.ids)
        ids = self._cut(encoding.ids, encoding.sequence_ids, given.max_length)
        if not given.filled_chats:
            return ids
        filled = (Input(text, None, given.add_special_tokens) for text in given.filled_chats)
        ending = common_ending(*(self.encode(chat, ()) for chat in filled))
        return (ids[: max(0, len(ids) - len(ending))] + ending)[-len(ids) :]

    def pooled(self, given: Input, ids: TokenIds) -> PooledRange:
        """The positions that the adapter pools, among the input's `ids`."""
        prefix_length = 0
        if given.prefix and not self._task.include_prompt:
            alone = self.encode(replace(given, content=given.prefix), ())
            prefix_length = len(alone)
            if alone and alone[-1] in self._tokenizer.named_special_ids:
                prefix_length -= 1  # That token follows the text, and not the prompt.
        if prefix_length >= len(ids):
            message = "The input has no tokens to pool."
            if prefix_length:
                message += (
                    f" This embedder leaves out as many as its prompt has, which is "
                    f"{prefix_length}. Send a longer text."
                )
            raise RequestError(message, self._job.prompt_field)
        return self._task.pooled(ids, prefix_length)

    def _role(self, index: int) -> Role:
        if self._pooling.queries is None:
            return None
        return "query" if index < self._pooling.queries else "document"

    async def _input(self, prompt: Prompt, role: Role) -> Input:
        if isinstance(prompt, tuple):
            if self._pooling.prompt_name is not None:
                raise RequestError("Token ids take no prompt_name. Send a text.", "prompt_name")
            return Input(prompt, self._wanted_length)
        if prompt == "" and role is None:
            raise RequestError("The text is empty.", self._job.prompt_field)
        prefix, max_length = self._prefix(role), self._max_length(role)
        if self._rules.message_format and not self._job.media:
            return await self._through_template(prompt, prefix, role, max_length)
        add_special_tokens = self._job.add_special_tokens
        if isinstance(prompt, Chat):
            messages = (*_system_messages(prefix), *prompt.messages)
            options = self._template_options(prompt.template_options, role)
            chat = replace(prompt, messages=messages, template_options=options)
            text, _ = await render_chat(chat, self._tokenizer, self._job.tenant)
            if self._rules.message_format:
                add_special_tokens = self._processor_adds_special_tokens(text)
            return Input(text, max_length, add_special_tokens)
        if isinstance(prompt, TextPair):
            pair = TextPair(prefix + prompt.query, prompt.document)
            return Input(pair, max_length, add_special_tokens)
        return Input(prefix + prompt, max_length, add_special_tokens, prefix)

    def _prefix(self, role: Role) -> str:
        """The adapter's prompt for a text. When scoring, `prompt_name` is for the queries alone."""
        name = self._pooling.prompt_name
        if name is None or role == "document":
            name = role or self._rules.default_prompt_name
        return "" if name is None else self._rules.prompts.get(name, "")

    def _max_length(self, role: Role) -> int | None:
        saved = self._rules.max_length
        if role == "query":
            saved = self._rules.query_length or saved
        elif role == "document":
            saved = self._rules.document_length or saved
        return min(filter(None, (saved, self._wanted_length)), default=None)

    def _template_options(self, given: Mapping[str, Any], role: Role) -> dict[str, Any]:
        """The template's variables. No answer follows, so by default none is begun."""
        defaults: dict[str, Any] = {"add_generation_prompt": False}
        if role:
            defaults["task"] = role
        return {**defaults, **self._rules.template_options, **given}

    async def _through_template(
        self, prompt: str | TextPair | Chat, prefix: str, role: Role, max_length: int | None
    ) -> Input:
        """Render a prompt as sentence-transformers does, without adapting it to the template."""
        messages = [*_system_messages(prefix), *_as_messages(prompt)]
        options = self._template_options(prompt.variables if isinstance(prompt, Chat) else {}, role)
        text = await self._render(messages, options)
        whole = Input(text, max_length, self._processor_adds_special_tokens(text))
        may_be_cut = max_length and _MOST_TOKENS_PER_CHARACTER * len(text) >= max_length
        if not (may_be_cut and self._rules.restores_suffix):
            return whole
        filled = [_filled(messages, filler) for filler in _FILLERS]
        key = repr((filled, options))  # All plain texts of a job have the same.
        if key not in self._filled_chats:
            self._filled_chats[key] = tuple([await self._render(chat, options) for chat in filled])
        return replace(whole, filled_chats=self._filled_chats[key])

    def _processor_adds_special_tokens(self, chat: str) -> bool:
        """Whether transformers' `apply_chat_template` adds special tokens to a rendered chat.

        A tokenizer's never does. A multimodal model's processor does, unless BOS starts the chat.
        """
        bos = self._tokenizer.special_tokens.get("bos_token")
        has_processor = "processor_class" in self._tokenizer.settings
        return has_processor and not (bos and chat.startswith(bos))

    async def _render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        if self._rules.message_format == "structured":
            messages = list(map(_with_parts, messages))
        else:
            messages = [{**message, "content": text_of(message)} for message in messages]
        with overloaded_on_timeout():
            return await self._tokenizer.render_async(messages, options, self._job.tenant)

    def _encode_with_media(self, text: str, given: Input, items: Sequence[Item]) -> TokenIds:
        modality = items[0].modality
        placeholder = modality.spec.placeholder
        framed = Input(modality.frame(text, self._tokenizer.pieces), None, given.add_special_tokens)
        whole = expand(self.encode(framed, ()), placeholder, items)
        ids = self._cut_plainly(whole, given.max_length)
        if ids.count(placeholder) < whole.count(placeholder):
            raise RequestError(
                f"The chat has {len(whole)} tokens, and to keep only {len(ids)} would cut into its "
                "media.",
                "messages",
            )
        return ids

    def _cut_plainly(self, ids: TokenIds, max_length: int | None) -> TokenIds:
        return ids if max_length is None else self._cut(ids, [0] * len(ids), max_length)

    def _cut(self, ids: Sequence[int], text_numbers: Sequence[int | None], length: int) -> TokenIds:
        side = self._pooling.truncation_side or self._rules.truncation_side
        return truncate(ids, text_numbers, length, side)


def texts_of(prompts: Iterable[Prompt]) -> list[str]:
    """The plain texts among some prompts, with both texts of each pair."""
    texts: list[str] = []
    for prompt in prompts:
        if isinstance(prompt, TextPair):
            texts += (prompt.query, prompt.document)
        elif isinstance(prompt, str):
            texts.append(prompt)
    return texts


def _require_options(job: Job, pooling: Pooling, task: Task) -> None:
    """Refuse what a job asks for and its adapter cannot do."""
    if task.width != 1 and any(isinstance(prompt, TextPair) for prompt in job.prompts):
        raise RequestError(
            f"A score needs a classifier with one output, and this one has {task.width}. "
            "/classify and LLM.classify give them all.",
            "model",
        )
    if pooling.dimensions is not None:
        if task.name != "embed":
            raise RequestError("Only an embedder takes dimensions.", "dimensions")
        if not 1 <= pooling.dimensions <= task.width:
            message = f"dimensions must be from 1 to {task.width}, which is this embedder's size."
            raise RequestError(message, "dimensions")
    if pooling.prompt_name is not None and pooling.prompt_name not in task.text.prompts:
        names = ", ".join(f'"{name}"' for name in task.text.prompts) or "none"
        message = (
            f'There is no prompt named "{pooling.prompt_name:.100}". This adapter has {names}.'
        )
        raise RequestError(message, "prompt_name")


def _system_messages(prefix: str) -> list[Message]:
    return [{"role": "system", "content": prefix}] if prefix else []


def _as_messages(prompt: str | TextPair | Chat) -> list[Message]:
    if isinstance(prompt, Chat):
        return list(map(normalize, prompt.messages))
    if isinstance(prompt, TextPair):
        return [
            {"role": "query", "content": prompt.query},
            {"role": "document", "content": prompt.document},
        ]
    return [{"role": "user", "content": prompt}]


def _with_parts(message: Message) -> Message:
    if isinstance(message["content"], str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message


def _filled(messages: Sequence[Message], filler: str) -> list[Message]:
    """The chat with `filler` for each text. A system message stays, as an ending may show it."""
    return [
        message if message["role"] == "system" else {**message, "content": filler}
        for message in messages
    ]
