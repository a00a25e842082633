"""Text to tokens and back, with the chat template, end tokens and sampling defaults."""

import asyncio
import hashlib
import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import tokenizers
from pydantic import BaseModel, Field
from tokenizers import normalizers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.chat_template_utils import render_jinja_template

from ..adapter.folder import GENERATION_FILE, SETTINGS_FILES, TEMPLATE_FILES, VOCABULARY_FILES
from ..adapter.tasks.reading import read_task
from ..checkpoint.textfiles import read_json, validate
from ..errors import AdapterError, ModelError, RequestError
from ..families.table import read_spec
from ..media.modality import Modality
from ..spec import DecoderSpec
from ..tasks.task import Task
from .chat_template import Renderer
from .plain_tokens import PlainTokens
from .template_files import Templates, parse_templates, read_templates
from .template_process import Outline, Reply
from .tokenizer_files import BaseTokenizerFiles, Files, digests, present

Message = Mapping[str, Any]

# The byte that each character of a byte-level vocabulary stands for.
_BYTE_LEVEL = {character: byte for byte, character in bytes_to_unicode().items()}
_KEPT_PARSED = 4  # How many adapters' tokenizers are cached, in case the same files come again.

_TRIAL_CHAT = [{"role": role, "content": "Hello."} for role in ("user", "assistant", "user")]
_TRIAL_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}


class TemplateRefusal(RequestError):
    """A valid chat template raised an error on a request's messages."""


class _Generation(BaseModel, allow_inf_nan=False):
    """The fields of generation_config.json that apply."""

    eos_token_id: int | list[int] | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    max_new_tokens: int | None = None
    do_sample: bool | Any = Field(None, union_mode="left_to_right")
    """Whether to sample. A value that is neither true nor false is ignored, and not refused."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The large part of a tokenizer: its tokens and its pipeline. Equal tokenizers share one."""

    core: tokenizers.Tokenizer
    digest: str
    """A hash of everything that decides how `core` encodes and decodes."""
    spellings: dict[int, bytes] = field(default_factory=dict)
    """The cache of `Tokenizer.token_bytes`."""

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """The special tokens, which `skip_special_tokens` leaves out of a text."""
        added = self.core.get_added_tokens_decoder()
        return frozenset(token for token, entry in added.items() if entry.special)

    @cached_property
    def plain_tokens(self) -> PlainTokens:
        return PlainTokens(self.core, self.special_ids)

    @cached_property
    def lower_casing_core(self) -> tokenizers.Tokenizer:
        """A copy of `core` that first puts all text but the special tokens in lower case."""
        copy = tokenizers.Tokenizer.from_str(self.core.to_str())
        copy.encode_special_tokens = self.core.encode_special_tokens
        steps = [] if copy.normalizer is None else [copy.normalizer]
        copy.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
        return copy

    def spell(self, token: int) -> bytes:
        """The bytes that a token adds to a text. An id that has no token adds none."""
        # SentencePiece drops the space at the start of a text, so read the token's second copy.
        once = self.core.decode([token], skip_special_tokens=False)
        twice = self.core.decode([token, token], skip_special_tokens=False)
        text: str = twice[len(once) :]
        if "\ufffd" not in once:
            return text.encode()
        # The token is part of a character, which `decode` cannot return.
        piece: str = self.core.id_to_token(token) or ""
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        if set(piece) <= _BYTE_LEVEL.keys():
            return bytes(_BYTE_LEVEL[character] for character in piece)
        return text.encode()


@dataclass(frozen=True)
class Tokenizer:
    """The tokenizer of the base or of one adapter, with chat templates and sampling defaults."""

    vocabulary: Vocabulary
    special_tokens: Mapping[str, str]
    """The text of `bos_token` and its like, which a template gets as variables."""
    templates: Templates
    end_ids: frozenset[int]
    """The tokens that end an answer."""
    renderer: Renderer
    settings: Mapping[str, Any]
    """The plain values of tokenizer_config.json."""
    modality: Modality | None = None
    """Turns the model's images or clips into tokens, if it takes any."""
    sampling: Mapping[str, float] = field(default_factory=dict)
    """The saved sampling settings, by their names in a request."""
    greedy: bool = False
    """Whether the saved settings switch sampling off."""
    max_new_tokens: int | None = None
    """The saved limit on an answer's tokens, for a request that gives none."""
    cleans_up_spaces: bool = False
    """Whether transformers' `decode` removes spaces before punctuation."""
    named_special_ids: frozenset[int] = frozenset()
    """The special tokens that the settings name, which are transformers' `all_special_ids`."""
    task: Task = field(default_factory=Task)
    """What the model computes from a prompt, and all else that must be known before its weights."""
    _outlines: dict[str, Outline] = field(default_factory=dict, init=False, compare=False)
    """The outlines of this tokenizer's templates, kept alive for the renderer's weak cache."""

    @property
    def defaults(self) -> Mapping[str, float]:
        """The sampling settings of a request that gives none."""
        return {**self.sampling, "temperature": 0} if self.greedy else self.sampling

    @property
    def chat_template(self) -> str | None:
        return self.templates.default

    @property
    def special_ids(self) -> frozenset[int]:
        return self.vocabulary.special_ids

    def template(self, options: Mapping[str, Any]) -> str | None:
        """Choose the template for a chat: the one for tool use, if there are tools and it exists.

        As in transformers, even an empty list of tools counts.
        """
        if options.get("tools") is not None and self.templates.tool_use:
            return self.templates.tool_use
        return self.templates.default

    def info(self) -> dict[str, Any]:
        """The settings, special tokens and template, as a caller may see them."""
        return {**self.settings, **self.special_tokens, "chat_template": self.chat_template}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = self.encoding(text, add_special_tokens).ids
        return ids

    def encoding(
        self, text: str | tuple[str, str], add_special_tokens: bool, lower_case: bool = False
    ) -> tokenizers.Encoding:
        """The tokens of a text, or of a pair of texts, without their offsets."""
        core = self.vocabulary.lower_casing_core if lower_case else self.vocabulary.core
        with _requiring_unicode():  # Only the batch methods release the GIL.
            [encoding] = core.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding

    def first_tokens(self, text: str, count: int) -> str:
        """The longest start of a text that lies within its first `count` tokens."""
        with _requiring_unicode():
            [encoding] = self.vocabulary.core.encode_batch([text], add_special_tokens=False)
        if len(encoding) <= count:
            return text
        offsets = encoding.offsets  # Two tokens overlap if they share a character.
        return text[: min(offsets[count - 1][1], offsets[count][0])]

    async def render_async(
        self, messages: Sequence[Message], options: Mapping[str, Any], tenant: str = ""
    ) -> str:
        """A chat as the text of a prompt. `options` are those of `apply_chat_template`.

        Raises RequestError if the template fails, and TimeoutError if too many chats wait for it.
        """
        return _text(await asyncio.wrap_future(self.submit(messages, options, tenant)))

    async def outline(self, options: Mapping[str, Any], tenant: str = "") -> Outline:
        """The `Outline` of the template that `options` choose. Raises as `render_async` does."""
        template = self._require_template(options)
        outline = self.renderer.outlines.get(template)
        if outline is None:
            reply = await asyncio.wrap_future(self.renderer.submit(template, None, tenant))
            outline = Outline(**json.loads(_text(reply)))
            outline = self.renderer.outlines.setdefault(template, outline)
        self._outlines[template] = outline
        return outline

    def _require_template(self, options: Mapping[str, Any]) -> str:
        template = self.template(options)
        if template is None:
            raise RequestError(
                "This model has no chat template. Send a plain prompt, or give it a "
                "chat_template.jinja; a server also takes --chat-template.",
                "messages",
            )
        return template

    def submit(
        self, messages: Sequence[Message], options: Mapping[str, Any], tenant: str = ""
    ) -> Future[Reply]:
        """Queue a chat for rendering, and return the future `Reply`.

        A failure of the template is reported in the reply, and is not raised.
        """
        template = self._require_template(options)
        continuing = options.get("continue_final_message")
        variables = {**self.special_tokens, "add_generation_prompt": not continuing, **options}
        if continuing and variables["add_generation_prompt"]:
            message = "continue_final_message needs add_generation_prompt to be false."
            raise RequestError(message, "continue_final_message")
        try:
            variables["messages"] = list(map(dict, messages))
            return self.renderer.submit(template, variables, tenant)
        except (TypeError, ValueError, RecursionError) as cause:
            raise RequestError(f"The chat is not plain JSON data: {cause}.", "messages") from cause

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The tokens as the vocabulary spells them."""
        return [self.vocabulary.core.id_to_token(token) or "" for token in ids]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        text: str = self.vocabulary.core.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def token_bytes(self, token: int) -> bytes:
        """The bytes that one token adds to a text, which may be part of a character."""
        spellings = self.vocabulary.spellings
        if token not in spellings:
            # Ids past the vocabulary have no text, and must still be told apart.
            spellings[token] = self.vocabulary.spell(token) or f"token_id:{token}".encode()
        return spellings[token]


class Tokenizers:
    """Loads the base's tokenizer and those of its adapters, which share what they can with it."""

    def __init__(
        self, folder: Path, chat_template: str | None = None, modality: Modality | None = None
    ) -> None:
        """Load the base's tokenizer. `chat_template`, if given, replaces the base's templates."""
        self._folder = folder
        self._files = BaseTokenizerFiles(folder)
        self._vocabularies: WeakValueDictionary[str, Vocabulary] = WeakValueDictionary()
        self._loaded: dict[tuple[tuple[str, str], ...], Tokenizer] = {}
        """Adapters' tokenizers by their files' digests, the least recently used first."""
        self._lock = threading.Lock()
        self._renderer = Renderer()

        bare = self._wrap(self._files.loaded, ModelError)
        configured = bare.templates
        if modality:
            configured = configured._replace(default=modality.chat_template(bare.chat_template))
        shipped = read_templates(folder, configured, modality is not None, ModelError)
        self._shipped_tool_template = shipped.tool_use
        self._shipped_templates = [shipped.default]
        # An adapter may hold a copy of the tokenizer's own template, since a saved tokenizer lacks
        # the processor's.
        if not (folder / TEMPLATE_FILES[0]).exists():
            self._shipped_templates.append(bare.chat_template)
        templates = shipped if chat_template is None else Templates(chat_template)

        generation = folder / GENERATION_FILE
        if not generation.exists():  # transformers then takes the end tokens from config.json.
            generation = folder / "config.json"
        tokenizer = replace(bare, templates=templates, modality=modality)
        self.base = _with_generation(tokenizer, generation, ModelError)
        _check_syntax(templates)

    def for_adapter(self, folder: Path) -> Tokenizer:
        """An adapter's tokenizer. Whatever its folder does not say comes from the base."""
        if not folder.is_dir():
            raise AdapterError(f"Its folder {folder} is missing.")
        tokenizer = self.base
        files = present(folder, (*VOCABULARY_FILES, *SETTINGS_FILES))
        hashes = digests(files, AdapterError)
        changed = {name for name in hashes if hashes[name] != self._files.digests.get(name)}
        if changed:
            new_vocabulary = not changed.isdisjoint(VOCABULARY_FILES)
            tokenizer = self._load_once(tuple(sorted(hashes.items())), files, new_vocabulary)
        modality = self.base.modality.for_adapter(folder) if self.base.modality else None
        templates = read_templates(folder, tokenizer.templates, modality is not None, AdapterError)
        task = read_task(folder, lambda: self._base_spec, tokenizer.settings)
        # The operator's template is for chats. Any other task needs the one it was trained with.
        keeps_template = task.name != "generate" and templates.default
        tokenizer = replace(
            tokenizer,
            modality=modality,
            special_tokens=tokenizer.special_tokens or self.base.special_tokens,
            templates=templates if keeps_template else self._inherit(templates),
            end_ids=tokenizer.end_ids | self.base.end_ids,
            sampling=self.base.sampling,
            greedy=self.base.greedy,
            max_new_tokens=self.base.max_new_tokens,
            task=task,
        )
        generation = folder / GENERATION_FILE
        if generation.exists():
            return _with_generation(tokenizer, generation, AdapterError)
        return tokenizer

    @cached_property
    def _base_spec(self) -> DecoderSpec:
        return read_spec(read_json(self._folder / "config.json", AdapterError))

    def _inherit(self, saved: Templates) -> Templates:
        """Choose an adapter's templates, given those that it saved.

        A missing template, or a mere copy of the one in the base's files, is replaced by the
        template that the base is served with, which may be the operator's.
        """
        if saved.default not in (None, "", *self._shipped_templates):
            return saved
        if saved.tool_use in (None, "", self._shipped_tool_template):
            return self.base.templates
        return saved._replace(default=self.base.chat_template)

    def try_templates(self, adapter: Tokenizer) -> None:
        """Refuse an adapter whose own template is invalid, or breaks a limit on a short chat."""
        for template, tools in zip(adapter.templates, (None, [_TRIAL_TOOL]), strict=True):
            if template and template not in self.base.templates:
                try:
                    reply = adapter.submit(_TRIAL_CHAT, {"tools": tools}).result()
                except TimeoutError as cause:
                    raise AdapterError(f"{cause} Try again later.") from cause
                if reply.outcome == "unsound":
                    raise AdapterError(f"The chat template {reply.text.rstrip('.')}.")

    def close(self) -> None:
        self._renderer.close()

    def _load_once(
        self, key: tuple[tuple[str, str], ...], files: Files, new_vocabulary: bool
    ) -> Tokenizer:
        """Load the tokenizer in `files`, with a cache, since many adapters hold the same files."""
        with self._lock:
            tokenizer = self._loaded.pop(key, None)
            if tokenizer is None:
                loaded = self._files.load_adapters(files, new_vocabulary)  # Up to a second.
                tokenizer = self._wrap(loaded, AdapterError)
            self._loaded[key] = tokenizer
            if len(self._loaded) > _KEPT_PARSED:
                del self._loaded[next(iter(self._loaded))]
            return tokenizer

    def _wrap(self, loaded: Any, error: type[Exception]) -> Tokenizer:
        """Build a `Tokenizer` from a tokenizer that transformers has loaded."""
        core = loaded.backend_tokenizer
        core.no_truncation()  # Trainers leave these two switched on in the saved file.
        core.no_padding()
        # split_special_tokens changes the tokens, and is no part of the serialized form.
        digest = hashlib.sha256(f"{core.to_str()}{core.encode_special_tokens}".encode()).hexdigest()
        return Tokenizer(
            self._vocabularies.setdefault(digest, Vocabulary(core, digest)),
            dict(loaded.special_tokens_map),
            parse_templates(loaded.chat_template, "tokenizer_config.json", error),
            frozenset({loaded.eos_token_id} - {None}),
            self._renderer,
            _settings(loaded),
            cleans_up_spaces=_cleans_up_spaces(loaded),
            named_special_ids=frozenset(loaded.all_special_ids),
        )


@contextmanager
def _requiring_unicode() -> Iterator[None]:
    """Turn the tokenizer's error for a lone surrogate into a RequestError."""
    try:
        yield
    except (TypeError, UnicodeError) as cause:  # A template can write a lone surrogate, too.
        raise RequestError("The text is not valid Unicode: it has a lone surrogate.") from cause


def _text(reply: Reply) -> str:
    """The text of a reply, or the error that its outcome stands for."""
    if reply.outcome == "refused":
        raise TemplateRefusal(f"The chat template refused the messages: {reply.text}", "messages")
    if reply.outcome == "unsound":
        raise RequestError(f"The chat template {reply.text.rstrip('.')}.", "messages")
    return reply.text


def _check_syntax(templates: Templates) -> None:
    """Refuse a base whose templates do not compile. A base is trusted, so no sandbox is used."""
    try:
        for template in filter(None, templates):
            render_jinja_template([], chat_template=template)
    except Exception as cause:
        raise ModelError(f"The chat template is not valid Jinja: {cause}.") from cause


def _cleans_up_spaces(loaded: Any) -> bool:
    """Whether transformers' `decode` removes spaces before punctuation for this tokenizer.

    A BPE tokenizer needs a second setting to be on for that.
    """
    insisting = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    bpe = isinstance(loaded.backend_tokenizer.model, tokenizers.models.BPE)
    return bool(loaded.clean_up_tokenization_spaces and (not bpe or getattr(loaded, insisting, 0)))


def _settings(loaded: Any) -> dict[str, Any]:
    """A loaded tokenizer's string and integer settings, except those about local files."""
    plain = {
        name: value
        for name, value in loaded.init_kwargs.items()
        if isinstance(value, str | int) and not name.endswith(("_file", "_path", "_only", "_local"))
    }
    return plain | {"tokenizer_class": type(loaded).__name__}


def _with_generation(tokenizer: Tokenizer, path: Path, error: type[Exception]) -> Tokenizer:
    """The tokenizer with the end tokens and sampling defaults of a generation_config.json added."""
    saved = validate(_Generation, read_json(path, error), path.name, error)
    fields = saved.model_dump(exclude_none=True)
    ends = fields.pop("eos_token_id", [])
    end_ids = tokenizer.end_ids | set(ends if isinstance(ends, list) else [ends])
    max_new_tokens = fields.pop("max_new_tokens", tokenizer.max_new_tokens)
    do_sample = fields.pop("do_sample", None)
    if isinstance(do_sample, bool):
        greedy = not do_sample
    else:  # An adapter's own temperature outweighs the base's do_sample.
        greedy = tokenizer.greedy and "temperature" not in fields
    return replace(
        tokenizer,
        end_ids=end_ids,
        sampling={**tokenizer.sampling, **fields},
        greedy=greedy,
        max_new_tokens=max_new_tokens if max_new_tokens and max_new_tokens > 0 else None,
    )
