"""Rewrites the module names in an adapter's file, where a trainer has names of its own.

`SiteMap.canonical` already takes every prefix under which a base's modules are known. This module
deals with what is left:

- Tinker calls the head `unembed_tokens`, and gpt-oss's attention `attn`. On a tied base, its
  converter saves the head's pair under the embedding's name.
- A tool that changes the keys' prefix may leave the config's patterns as they were.
"""

import re
from dataclasses import replace

from ..checkpoint.base import BaseCheckpoint
from .config import AdapterConfig
from .keys import Saved

_TINKERS_HEAD = "model.unembed_tokens"
_TINKERS_ATTENTION = re.compile(r"^(model\.layers\.\d+)\.attn\.")


def respell(modules: list[Saved], config: AdapterConfig, base: BaseCheckpoint) -> list[Saved]:
    """Give each module a name that the base knows, in the spelling of the config's patterns."""
    return [_as_configured(_from_tinker(saved, base), config, base) for saved in modules]


def _from_tinker(saved: Saved, base: BaseCheckpoint) -> Saved:
    site_map = base.site_map
    name = site_map.canonical(saved.name)
    if name == _TINKERS_HEAD or _is_tied_heads_pair(name, saved, base):
        return replace(saved, name=site_map.head.name, is_foreign=True)
    ours = _TINKERS_ATTENTION.sub(r"\1.self_attn.", name)
    if name in site_map.parts or (ours != name and ours in site_map.modules):
        return replace(saved, name=ours, is_foreign=True)
    return saved


def _is_tied_heads_pair(name: str, saved: Saved, base: BaseCheckpoint) -> bool:
    """Whether a tied embedding has a linear layer's pair, whose A takes the hidden state."""
    embedding = base.site_map.embedding
    if not (base.tied and name == embedding.name and saved.tensors.keys() == {"a", "b"}):
        return False
    return ".lora_A." in saved.keys["a"] and saved.tensors["a"].shape[-1] == embedding.shape[1]


def _as_configured(saved: Saved, config: AdapterConfig, base: BaseCheckpoint) -> Saved:
    """The module under another prefix, if only that lets `rank_pattern` give it its rank."""
    a = saved.tensors.get("a")
    if a is None or saved.any_rank or not config.rank_pattern:
        return saved
    if config.lora_rank(saved.name) == len(a):
        return saved
    for name in base.site_map.spellings(saved.name):
        is_matched = any(config.matches(key, name) for key in config.rank_pattern)
        if is_matched and config.lora_rank(name) == len(a):
            return replace(saved, name=name)
    return saved
