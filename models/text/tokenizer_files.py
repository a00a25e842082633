"""Reads a base's and its adapters' tokenizer files with transformers.

The class that reads the files matters as much as they do: most classes discard the pipeline in
tokenizer.json and build their own. transformers corrects a wrongly named class, such as Phi-4's,
from config.json, which an adapter's folder lacks. So whatever an adapter has copied from the base
is read by the class that read the base's.
"""

import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ..adapter.folder import SETTINGS_FILES, VOCABULARY_FILES
from ..checkpoint.textfiles import read_bytes, read_json, read_text
from ..errors import AdapterError, ModelError

Files = Mapping[str, Path]
"""The paths of a folder's tokenizer files, by name."""

_TOKENIZER = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
# These classes use tokenizer.json as it is.
_PLAIN_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend")


class BaseTokenizerFiles:
    """The base's tokenizer as transformers loads it, against which adapters' files are read."""

    def __init__(self, folder: Path) -> None:
        self._files = present(folder, (*VOCABULARY_FILES, *SETTINGS_FILES, "config.json"))
        self.digests = digests(self._files, ModelError)
        self.loaded = _load(_cleaned(self._files, ModelError), ModelError)
        self._class_name = _class_name(self._files, ModelError)

    def load_adapters(self, files: Files, new_vocabulary: bool) -> Any:
        """Load an adapter's tokenizer with transformers.

        `new_vocabulary` is false if only the adapter's settings files differ from the base's.
        """
        if digests(self._files, AdapterError) != self.digests:  # The files are read again below.
            raise AdapterError(
                "The base model's tokenizer files have changed since the start; put the first "
                "ones back, or restart."
            )
        if not new_vocabulary:
            return self._load_settings(files)
        cleaned = _cleaned(files, AdapterError)
        if _TOKENIZER in files and self._has_bases_pipeline(files):
            if _SETTINGS not in files and _SETTINGS in self._files:
                settings = _cleaned({_SETTINGS: self._files[_SETTINGS]}, AdapterError)[_SETTINGS]
                settings.pop("added_tokens_decoder", None)  # The adapter's file lists its own.
                cleaned[_SETTINGS] = settings
            return self._load_as_base(cleaned)
        loaded = _load(cleaned, AdapterError)
        if _TOKENIZER not in files and _pieces(loaded) == _pieces(self.loaded):
            # A slow tokenizer saves its pieces and no pipeline.
            return self._load_settings({n: p for n, p in files.items() if n in SETTINGS_FILES})
        return loaded

    def _load_settings(self, files: Files) -> Any:
        """Load a tokenizer from the base's vocabulary files and an adapter's settings files."""
        inherited = dict(self._files)
        # In transformers, the base's special_tokens_map.json would override the adapter's settings.
        if _SETTINGS in files:
            inherited.pop("special_tokens_map.json", None)
        return self._load_as_base(_cleaned({**inherited, **files}, AdapterError))

    def _load_as_base(self, cleaned: dict[str, Any]) -> Any:
        """Load a tokenizer from the `cleaned` files, with the class that loaded the base's."""
        # Llama's class reads `legacy` to put a space after special tokens, and does not save it.
        if _SETTINGS in cleaned and hasattr(self.loaded, "legacy"):
            cleaned[_SETTINGS].setdefault("legacy", self.loaded.legacy)
        return _load(cleaned, AdapterError, type(self.loaded))

    def _has_bases_pipeline(self, files: Files) -> bool:
        """Whether an adapter's files normalize, split and decode text as the base's do."""
        name = _class_name(files, AdapterError)
        if name == self._class_name and name not in _PLAIN_CLASSES:
            return True
        return _pipeline(read_json(files[_TOKENIZER], AdapterError)) in self._pipelines

    @cached_property
    def _pipelines(self) -> list[str | None]:
        """The base's normalizer, pre-tokenizer and decoder, both as loaded and as saved."""
        forms = [json.loads(self.loaded.backend_tokenizer.to_str())]
        if _TOKENIZER in self._files:
            forms.append(read_json(self._files[_TOKENIZER], AdapterError))
        return list(map(_pipeline, forms))


def present(folder: Path, names: Sequence[str]) -> dict[str, Path]:
    """The paths of those named files that exist in the folder."""
    return {name: folder / name for name in names if (folder / name).is_file()}


def digests(files: Files, error: type[Exception]) -> dict[str, str]:
    return {name: hashlib.sha256(read_bytes(p, error)).hexdigest() for name, p in files.items()}


def _class_name(files: Files, error: type[Exception]) -> str:
    settings = read_json(files[_SETTINGS], error) if _SETTINGS in files else {}
    return str(settings.get("tokenizer_class") or "").removesuffix("Fast")


def _pieces(loaded: Any) -> Any:
    """A loaded tokenizer's vocabulary without its added tokens."""
    return loaded.backend_tokenizer.get_vocab(with_added_tokens=False)


def _pipeline(saved: Mapping[str, Any]) -> str | None:
    """Serialize a tokenizer.json's normalizer, pre-tokenizer and decoder, for comparison.

    The result is the same whichever version of the library saved them, and None if they are
    invalid.
    """
    steps = {step: saved.get(step) for step in ("normalizer", "pre_tokenizer", "decoder")}
    empty = {"type": "BPE", "vocab": {}, "merges": []}
    try:
        return str(tokenizers.Tokenizer.from_str(json.dumps({**steps, "model": empty})).to_str())
    except Exception:  # The load that follows names the fault.
        return None


def _cleaned(files: Files, error: type[Exception]) -> dict[str, Any]:
    """Read each file's content: a dict for a file of settings, and bytes for any other.

    Settings that name a file are dropped.
    """
    cleaned: dict[str, Any] = {}
    for name, path in files.items():
        if name in (_SETTINGS, "special_tokens_map.json", "config.json"):
            fields = read_json(path, error)
            cleaned[name] = {k: v for k, v in fields.items() if not k.endswith(("_file", "_files"))}
        elif name.endswith(".model"):
            cleaned[name] = read_bytes(path, error)
        else:
            cleaned[name] = read_text(path, error).encode()
    return cleaned


def _load(cleaned: Mapping[str, Any], error: type[Exception], reader: Any = AutoTokenizer) -> Any:
    """Load a tokenizer from a temporary copy of the files, in UTF-8 and without remote code."""
    if not cleaned.keys() & set(VOCABULARY_FILES):
        raise error(f"The tokenizer is missing: there is none of {', '.join(VOCABULARY_FILES)}.")
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in cleaned.items():
            if isinstance(content, dict):
                code = content.pop("auto_map", None)  # Its oldest form lists the two classes.
                if reader is AutoTokenizer and (type(code) is list or "AutoTokenizer" in str(code)):
                    reader = PreTrainedTokenizerFast
                content = json.dumps(content).encode()
            Path(scratch, name).write_bytes(content)
        try:
            loaded = reader.from_pretrained(scratch, trust_remote_code=False, local_files_only=True)
        except Exception as cause:  # The tokenizers library raises plain Exception.
            message = f"The tokenizer ({', '.join(cleaned)}) cannot be loaded: {cause}"
            raise error(message) from cause
    if not hasattr(loaded, "backend_tokenizer"):
        raise error("The tokenizer has no fast form; save it as tokenizer.json.")
    return loaded
