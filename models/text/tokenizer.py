"""Text to tokens and back, with the chat template, end tokens and sampling defaults."""

import asyncio
import hashlib
import json
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import tokenizers
from pydantic import BaseModel, Field
from transformers.utils.chat_template_utils import render_jinja_template

from ..adapter.folder import (
    GENERATION_FILE,
    PROCESSOR_FILES,
    SETTINGS_FILES,
    TEMPLATE_FILES,
    TOOL_TEMPLATE_FILES,
    VOCABULARY_FILES,
)
from ..checkpoint.textfiles import read_json, read_text, validate
from ..errors import AdapterError, ModelError, RequestError
from ..media.modality import Modality
from .chat_template import Renderer
from .template_process import Outline, Reply
from .tokenizer_files import BaseTokenizerFiles, Files, digests, present

Message = Mapping[str, Any]

# Byte-level vocabularies spell printable bytes as themselves, and number the others from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

_TRIAL_CHAT = [{"role": role, "content": "Hello."} for role in ("user", "assistant", "user")]
_TRIAL_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}


class TemplateRefusal(RequestError):
    """A sound chat template raised an error on these messages."""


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
    """A value that is neither true nor false says nothing, and is no reason to refuse."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The large part of a tokenizer. Equal ones are held once."""

    core: tokenizers.Tokenizer
    spellings: dict[int, bytes] = field(default_factory=dict)
    """The tokens that `token_bytes` has been asked for."""


class Templates(NamedTuple):
    default: str | None = None
    tool_use: str | None = None


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    special_tokens: Mapping[str, str]
    templates: Templates
    end_ids: frozenset[int]
    renderer: Renderer
    settings: Mapping[str, Any]
    """The plain values of tokenizer_config.json."""
    medium: Modality | None = None
    """Turns the model's images or clips into tokens, if it takes any."""
    sampling: Mapping[str, float] = field(default_factory=dict)
    """The saved sampling settings, by their names in a request."""
    greedy: bool = False
    max_new_tokens: int | None = None
    cleans_up_spaces: bool = False
    """Whether transformers' `decode` removes spaces before punctuation."""
    _outlines: dict[str, Outline] = field(default_factory=dict, init=False, compare=False)
    """Keeps its templates' outlines alive, which the renderer holds only weakly."""

    @property
    def defaults(self) -> Mapping[str, float]:
        """The sampling settings of a request that gives none."""
        return {**self.sampling, "temperature": 0} if self.greedy else self.sampling

    @property
    def chat_template(self) -> str | None:
        return self.templates.default

    def template(self, options: Mapping[str, Any]) -> str | None:
        """As in transformers, even an empty list of tools chooses their template."""
        return (
            options.get("tools") is not None and self.templates.tool_use
        ) or self.templates.default

    def info(self) -> dict[str, Any]:
        return {**self.settings, **self.special_tokens, "chat_template": self.chat_template}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        core = self.vocabulary.core  # Only its batch methods release the GIL.
        try:
            [encoding] = core.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except (TypeError, UnicodeError) as cause:
            raise RequestError("The text is not valid Unicode: it has a lone surrogate.") from cause
        ids: list[int] = encoding.ids
        return ids

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        """`options` are apply_chat_template's. Raises TimeoutError if the template is too busy."""
        return _text(self.submit(messages, options).result())

    async def render_async(
        self, messages: Sequence[Message], options: Mapping[str, Any], tenant: str = ""
    ) -> str:
        """It holds no thread while it waits, so a slow template delays no other."""
        return _text(await asyncio.wrap_future(self.submit(messages, options, tenant)))

    async def outline(self, options: Mapping[str, Any], tenant: str = "") -> Outline:
        """The outline of the template that those options choose. Raises as `render` does."""
        template = self._require_template(options)
        if not (outline := self.renderer.outlines.get(template)):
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
        """What one token adds to a text, which may be part of a character."""
        spellings = self.vocabulary.spellings
        if token not in spellings:
            # A table's spare rows have no text, and must still be told apart.
            spellings[token] = self._spell(token) or f"token_id:{token}".encode()
        return spellings[token]

    def _spell(self, token: int) -> bytes:
        # SentencePiece drops the space at the start of a text, so read the token's second copy.
        once, twice = (self.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
        text = twice[len(once) :]
        if "\ufffd" not in once:
            return text.encode()
        piece: str = self.vocabulary.core.id_to_token(token) or ""
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        if set(piece) <= _BYTE_LEVEL.keys():
            return bytes(_BYTE_LEVEL[character] for character in piece)
        return text.encode()


class Tokenizers:
    """The base's tokenizer, and its adapters', which share all that they can with it."""

    def __init__(
        self, folder: Path, chat_template: str | None = None, medium: Modality | None = None
    ) -> None:
        self._files = BaseTokenizerFiles(folder)
        self._vocabularies: WeakValueDictionary[str, Vocabulary] = WeakValueDictionary()
        self._loaded: dict[tuple[tuple[str, str], ...], Tokenizer] = {}
        self._lock, self._renderer = threading.Lock(), Renderer()

        bare = self._wrap(self._files.loaded, ModelError)
        template = medium.chat_template(bare.chat_template) if medium else bare.chat_template
        own = replace(bare, templates=bare.templates._replace(default=template), medium=medium)
        own = _with_templates(own, folder, ModelError)
        self._shipped_tool_template = own.templates.tool_use
        self._shipped_templates = [own.chat_template]
        if not (folder / TEMPLATE_FILES[0]).exists():  # A saved tokenizer lacks a processor's.
            self._shipped_templates.append(bare.chat_template)
        # transformers takes the end tokens from config.json when there is no other file.
        generation = folder / (
            GENERATION_FILE if (folder / GENERATION_FILE).exists() else "config.json"
        )
        self.base = _with_generation(own, generation, ModelError)
        if chat_template is not None:
            self.base = replace(self.base, templates=Templates(chat_template))
        _check_syntax(self.base.templates)

    def for_adapter(self, folder: Path) -> Tokenizer:
        if not folder.is_dir():
            raise AdapterError(f"Its folder {folder} is missing.")
        own = self.base
        files = present(folder, (*VOCABULARY_FILES, *SETTINGS_FILES))
        hashes = digests(files, AdapterError)
        if changed := dict(hashes.items() - self._files.digests.items()):
            new_vocabulary = not changed.keys().isdisjoint(VOCABULARY_FILES)
            own = self._load_once(tuple(sorted(hashes.items())), files, new_vocabulary)
        own = replace(own, medium=self.base.medium and self.base.medium.for_adapter(folder))
        own = _with_templates(own, folder, AdapterError)
        own = replace(
            own,
            special_tokens=own.special_tokens or self.base.special_tokens,
            templates=self._inherit(own.templates),
            end_ids=own.end_ids | self.base.end_ids,
            sampling=self.base.sampling,
            greedy=self.base.greedy,
            max_new_tokens=self.base.max_new_tokens,
        )
        generation = folder / GENERATION_FILE
        return _with_generation(own, generation, AdapterError) if generation.exists() else own

    def _inherit(self, own: Templates) -> Templates:
        """Copies of the base's templates give way to those that the base is served with."""
        if own.default not in (None, "", *self._shipped_templates):
            return own
        if own.tool_use in (None, "", self._shipped_tool_template):
            return self.base.templates
        return own._replace(default=self.base.chat_template)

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
        """Adapters from one trainer hold the same files, which take up to a second to parse."""
        with self._lock:
            own = self._loaded.pop(key, None)
            if own is None:
                own = self._wrap(self._files.load_adapters(files, new_vocabulary), AdapterError)
            self._loaded[key] = own
            if len(self._loaded) > 4:
                del self._loaded[next(iter(self._loaded))]
            return own

    def _wrap(self, loaded: Any, error: type[Exception]) -> Tokenizer:
        core = loaded.backend_tokenizer
        core.no_truncation()  # Trainers leave these two switched on in the saved file.
        core.no_padding()
        # split_special_tokens changes the tokens, and is no part of the serialized form.
        content = (
            f"{hashlib.sha256(core.to_str().encode()).hexdigest()}{core.encode_special_tokens}"
        )
        vocabulary = self._vocabularies.setdefault(content, Vocabulary(core))
        templates = _templates(loaded.chat_template, "tokenizer_config.json", error)
        ends = frozenset({loaded.eos_token_id} - {None})
        special = dict(loaded.special_tokens_map)
        own = Tokenizer(vocabulary, special, templates, ends, self._renderer, _settings(loaded))
        return replace(own, cleans_up_spaces=_cleans_up_spaces(loaded))


def _text(reply: Reply) -> str:
    if reply.outcome == "refused":
        raise TemplateRefusal(f"The chat template refused the messages: {reply.text}", "messages")
    if reply.outcome == "unsound":
        raise RequestError(f"The chat template {reply.text.rstrip('.')}.", "messages")
    return reply.text


def _check_syntax(templates: Templates) -> None:
    """Of the operator's own templates, which need no sandbox to be compiled."""
    try:
        for template in filter(None, templates):
            render_jinja_template([], chat_template=template)
    except Exception as cause:
        raise ModelError(f"The chat template is not valid Jinja: {cause}.") from cause


def _cleans_up_spaces(loaded: Any) -> bool:
    """As transformers decides: for BPE it takes a second setting too."""
    insisting = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    bpe = isinstance(loaded.backend_tokenizer.model, tokenizers.models.BPE)
    return bool(loaded.clean_up_tokenization_spaces and (not bpe or getattr(loaded, insisting, 0)))


def _settings(loaded: Any) -> dict[str, Any]:
    plain = {
        name: value
        for name, value in loaded.init_kwargs.items()
        if isinstance(value, str | int) and not name.endswith(("_file", "_path", "_only", "_local"))
    }
    return plain | {"tokenizer_class": type(loaded).__name__}


def _templates(saved: Any, file: str, error: type[Exception]) -> Templates:
    named = saved if isinstance(saved, dict) else {"default": saved}
    templates = Templates(*map(named.get, Templates._fields))
    if not all(isinstance(template, str | None) for template in templates):
        raise error(f"{file}: chat_template must be text.")
    return templates


def _with_templates(tokenizer: Tokenizer, folder: Path, error: type[Exception]) -> Tokenizer:
    """As in transformers, a template's own file replaces all those of tokenizer_config.json."""
    templates = tokenizer.templates
    jinja, wrapped = (folder / name for name in TEMPLATE_FILES)
    processor = folder / PROCESSOR_FILES[0]  # Early processors kept their template in it.
    early = read_json(processor, error) if tokenizer.medium and processor.is_file() else {}
    if saved := early.get("chat_template"):
        templates = _templates(saved, processor.name, error)
    elif jinja.is_file():
        templates = Templates(read_text(jinja, error))
    elif wrapped.is_file() and (saved := read_json(wrapped, error).get("chat_template")):
        templates = _templates(saved, wrapped.name, error)
    if path := next(iter(present(folder, TOOL_TEMPLATE_FILES).values()), None):
        templates = templates._replace(tool_use=read_text(path, error))
    return replace(tokenizer, templates=templates)


def _with_generation(tokenizer: Tokenizer, path: Path, error: type[Exception]) -> Tokenizer:
    saved = validate(_Generation, read_json(path, error), path.name, error)
    fields = saved.model_dump(exclude_none=True)
    ends = fields.pop("eos_token_id", [])
    end_ids = tokenizer.end_ids | set(ends if isinstance(ends, list) else [ends])
    most = fields.pop("max_new_tokens", tokenizer.max_new_tokens)
    if isinstance(do_sample := fields.pop("do_sample", None), bool):
        greedy = not do_sample
    else:  # An adapter's own temperature outweighs the base's do_sample.
        greedy = tokenizer.greedy and "temperature" not in fields
    return replace(
        tokenizer,
        end_ids=end_ids,
        sampling={**tokenizer.sampling, **fields},
        greedy=greedy,
        max_new_tokens=most if most and most > 0 else None,
    )
