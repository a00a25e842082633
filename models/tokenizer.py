"""Text to tokens and back, with the chat template, end tokens and sampling defaults."""

import hashlib
import json
import re
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import tokenizers
from pydantic import BaseModel, Field, ValidationError
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from .adapter.folder import GENERATION_FILE, SETTINGS_FILES, TEMPLATE_FILES, VOCABULARY_FILES
from .errors import AdapterError, ModelError, RequestError
from .media.medium import Medium
from .textfiles import read_bytes, read_json, read_text

Message = Mapping[str, Any]

# Byte-level vocabularies spell printable bytes as themselves, and number the others from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class _Generation(BaseModel, allow_inf_nan=False):
    """The fields of generation_config.json that apply."""

    eos_token_id: int | list[int] | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The large part of a tokenizer. Equal ones are held once."""

    core: tokenizers.Tokenizer
    spellings: dict[int, bytes] = field(default_factory=dict)
    """The tokens that `token_bytes` has been asked for."""


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    special_tokens: Mapping[str, str]
    chat_template: str | None
    end_ids: frozenset[int]
    defaults: Mapping[str, float] = field(default_factory=dict)
    """Sampling settings, by their names in a request."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        core = self.vocabulary.core  # Only its batch methods release the GIL.
        try:
            [encoding] = core.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except (TypeError, UnicodeError) as cause:
            raise RequestError("The text is not valid Unicode: it has a lone surrogate.") from cause
        ids: list[int] = encoding.ids
        return ids

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        if self.chat_template is None:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or serve it with "
                "--chat-template.",
                "messages",
            )
        options = {**self.special_tokens, "add_generation_prompt": True, **options}
        try:
            conversation = [dict(message) for message in messages]
            rendered: Any = render_jinja_template(
                [conversation], chat_template=self.chat_template, **options
            )
        except Exception as cause:  # A template may raise anything.
            raise RequestError(
                f"The chat template refused the messages: {cause}", "messages"
            ) from cause
        return str(rendered[0][0])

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
        self, folder: Path, chat_template: str | None = None, medium: Medium | None = None
    ) -> None:
        self._files = _present(folder, (*VOCABULARY_FILES, *SETTINGS_FILES, "config.json"))
        self._digests = _digests(self._files, ModelError)
        self._vocabularies: WeakValueDictionary[str, Vocabulary] = WeakValueDictionary()
        self._loaded: dict[tuple[tuple[str, str], ...], Tokenizer] = {}
        self._lock = threading.Lock()

        bare = self._load(self._files, ModelError)
        template = medium.chat_template(bare.chat_template) if medium else bare.chat_template
        own = _with_template(replace(bare, chat_template=template), folder, ModelError)
        self._shipped_templates = [own.chat_template]
        if not (folder / TEMPLATE_FILES[0]).exists():  # A saved tokenizer lacks a processor's.
            self._shipped_templates.append(bare.chat_template)
        # transformers takes the end tokens from config.json when there is no other file.
        generation = folder / (
            GENERATION_FILE if (folder / GENERATION_FILE).exists() else "config.json"
        )
        self.base = _with_generation(own, generation, ModelError)
        if chat_template is not None:
            self.base = replace(self.base, chat_template=chat_template)
        check_template(self.base.chat_template, ModelError)

    def for_adapter(self, folder: Path) -> Tokenizer:
        if not folder.is_dir():
            raise AdapterError(f"Its folder {folder} is missing.")
        own = self.base
        files = _present(folder, (*VOCABULARY_FILES, *SETTINGS_FILES))
        digests = _digests(files, AdapterError)
        if changed := dict(digests.items() - self._digests.items()):
            if changed.keys().isdisjoint(VOCABULARY_FILES):
                inherited = dict(self._files)
                if (
                    "tokenizer_config.json" in changed
                ):  # transformers lets this older file override it.
                    inherited.pop("special_tokens_map.json", None)
                files = inherited | files
            own = self._load_once(tuple(sorted(digests.items())), files)
        own = _with_template(own, folder, AdapterError)
        copied = own.chat_template in (None, "", *self._shipped_templates)
        own = replace(
            own,
            special_tokens=own.special_tokens or self.base.special_tokens,
            chat_template=self.base.chat_template if copied else own.chat_template,
            end_ids=own.end_ids | self.base.end_ids,
            defaults=self.base.defaults,
        )
        check_template(own.chat_template, AdapterError)
        generation = folder / GENERATION_FILE
        return _with_generation(own, generation, AdapterError) if generation.exists() else own

    def _load_once(self, key: tuple[tuple[str, str], ...], files: Mapping[str, Path]) -> Tokenizer:
        """Adapters from one trainer hold the same files, which take up to a second to parse."""
        with self._lock:
            known = key in self._loaded
            self._loaded[key] = self._loaded.pop(key) if known else self._load(files, AdapterError)
            if len(self._loaded) > 4:
                del self._loaded[next(iter(self._loaded))]
            return self._loaded[key]

    def _load(self, files: Mapping[str, Path], error: type[Exception]) -> Tokenizer:
        loaded = _from_files(files, error)
        core = loaded.backend_tokenizer
        core.no_truncation()  # Trainers leave these two switched on in the saved file.
        core.no_padding()
        content = hashlib.sha256(core.to_str().encode()).hexdigest()
        vocabulary = self._vocabularies.setdefault(content, Vocabulary(core))
        template = loaded.chat_template
        if isinstance(template, dict):
            template = template.get("default")
        ends = frozenset({loaded.eos_token_id} - {None})
        return Tokenizer(vocabulary, dict(loaded.special_tokens_map), template, ends)


def check_template(template: str | None, error: type[Exception]) -> None:
    try:
        if template is not None:
            render_jinja_template([], chat_template=template)
    except Exception as cause:
        raise error(f"The chat template is not valid Jinja: {cause}.") from cause


def _present(folder: Path, names: Sequence[str]) -> dict[str, Path]:
    return {name: folder / name for name in names if (folder / name).is_file()}


def _digests(files: Mapping[str, Path], error: type[Exception]) -> dict[str, str]:
    return {name: hashlib.sha256(read_bytes(p, error)).hexdigest() for name, p in files.items()}


def _from_files(files: Mapping[str, Path], error: type[Exception]) -> Any:
    """transformers gets a clean copy: plain UTF-8 that names no code and no other file."""
    if not files.keys() & set(VOCABULARY_FILES):
        raise error(f"The tokenizer is missing: there is none of {', '.join(VOCABULARY_FILES)}.")
    with tempfile.TemporaryDirectory() as scratch:
        remote = False
        for name, path in files.items():
            if name in ("tokenizer_config.json", "special_tokens_map.json", "config.json"):
                fields = read_json(path, error)
                code = fields.pop("auto_map", None)  # Its oldest form lists the two classes.
                remote |= isinstance(code, list) or "AutoTokenizer" in str(code)
                kept = {k: v for k, v in fields.items() if not k.endswith(("_file", "_files"))}
                data = json.dumps(kept).encode()
            elif name.endswith(".model"):
                data = read_bytes(path, error)
            else:
                data = read_text(path, error).encode()
            Path(scratch, name).write_bytes(data)
        try:
            loader: Any = PreTrainedTokenizerFast if remote else AutoTokenizer
            loaded = loader.from_pretrained(scratch, trust_remote_code=False, local_files_only=True)
        except Exception as cause:  # The tokenizers library raises plain Exception.
            raise error(f"The tokenizer ({', '.join(files)}) cannot be loaded: {cause}") from cause
    if not hasattr(loaded, "backend_tokenizer"):
        raise error("The tokenizer has no fast form; save it as tokenizer.json.")
    return loaded


def _with_template(tokenizer: Tokenizer, folder: Path, error: type[Exception]) -> Tokenizer:
    jinja, wrapped = (folder / name for name in TEMPLATE_FILES)
    if jinja.is_file():
        return replace(tokenizer, chat_template=read_text(jinja, error))
    if wrapped.is_file() and (template := read_json(wrapped, error).get("chat_template")):
        return replace(tokenizer, chat_template=template)
    return tokenizer


def _with_generation(tokenizer: Tokenizer, path: Path, error: type[Exception]) -> Tokenizer:
    try:
        fields = _Generation.model_validate(read_json(path, error)).model_dump(exclude_none=True)
    except ValidationError as cause:
        fault = cause.errors()[0]
        raise error(f"{path.name}: {fault['loc'][0]}: {fault['msg']}.") from cause
    ends = fields.pop("eos_token_id", [])
    end_ids = tokenizer.end_ids | set(ends if isinstance(ends, list) else [ends])
    return replace(tokenizer, end_ids=end_ids, defaults={**tokenizer.defaults, **fields})
