"""Writes the weighted sum of plain LoRA adapters as one PEFT folder.

As in PEFT's `add_weighted_adapter(combination_type="cat")`, the parts' pairs are joined along the
rank, with each part's weight and scale folded into its A. So the sum is exact.

- The parts are read as a replica reads them, so every spelling and layout can be blended. The
  result has PEFT's own.
- It is in float32, whatever the parts' types, since scaling 16-bit values would round them.
- A module's rank is the sum of those of the parts that adapt it, with no padding.
- Its bytes depend only on the parts' files, their weights and their order.
"""

import json
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from ....kernels.weights import EVERY, Index, StackedUpdate, Update
from ...checkpoint.base import BaseCheckpoint
from ...checkpoint.textfiles import read_json
from ...errors import AdapterError, AdapterTooLarge
from ...sites import FusedParameter, Module
from ...tasks.task import TaskName
from ...text.tokenizer import Tokenizer, Tokenizers
from ..folder import (
    CONFIG_FILE,
    GENERATION_FILE,
    PROCESSOR_FILES,
    TEXT_FILES,
    TOOL_TEMPLATE_FILES,
    WEIGHT_FILES,
)
from ..loader import Adapter, read_adapter

_PLAIN_FEATURES = {
    *("lora", "rslora", "embedding_lora", "head_lora", "expert_lora", "tower"),
    *("added_tokens", "chat_template", "end_tokens", "sampling_defaults", "processor"),
}
_EXPERT_LAYOUT = "0.19.1"  # The first release of PEFT with today's layout of fused experts.


class Part(NamedTuple):
    """One adapter of a blend. Its `name` is only for error messages."""

    name: str
    folder: Path
    weight: float


class _Term(NamedTuple):
    """Pairs whose scale is 1: a is [experts, rank, in] and b [experts, out, rank].

    A module that is no expert's has 1 in place of the number of experts.
    """

    a: Tensor
    b: Tensor


def require_plain(name: str, task: TaskName, features: Collection[str]) -> None:
    """Refuse a part whose registration found more than plain LoRA for generation."""
    if task != "generate":
        raise _not_plain(name, f'its task is "{task}"')
    if others := [feature for feature in features if feature not in _PLAIN_FEATURES]:
        raise _not_plain(name, f"its features include {', '.join(others)}")


def _not_plain(name: str, reason: str) -> AdapterError:
    return AdapterError(f'Its part "{name}" is not plain LoRA for generation: {reason}.')


def write_blend(
    parts: Sequence[Part], target: Path, base: BaseCheckpoint, tokenizers: Tokenizers, limit: int
) -> None:
    """Write the blend's files into `target`. The parts must have passed `require_plain`.

    Raises AdapterError, or AdapterTooLarge as soon as the pairs take more than `limit` bytes.
    """
    own_tokenizers = [tokenizers.for_adapter(part.folder) for part in parts]
    _require_same_text(parts, own_tokenizers, tokenizers.base)
    read = [(_read_part(part, base), part.weight) for part in parts]
    # A part without weight would only add to the rank, but a blend needs some tensors.
    weighted = [(adapter, weight) for adapter, weight in read if weight] or read[:1]
    folder = _PeftFolder(base, [adapter for adapter, _ in read], limit)
    for module in (*base.site_map.modules.values(), *base.tower.values()):
        if module.expert is None:
            terms = [t for adapter, w in weighted for t in _module_terms(adapter, w, module)]
            if terms:
                folder.add_module(module, _join(terms))
    # PEFT wraps a layer's experts once for each adapted parameter, and the last is the outermost.
    for parameter in reversed(base.site_map.fused.values()):
        terms = [t for adapter, w in weighted for t in _expert_terms(adapter, w, parameter)]
        if terms:
            folder.add_experts(parameter, _join(terms))
    folder.write(target)
    for name in (*TEXT_FILES, *TOOL_TEMPLATE_FILES):
        if (parts[0].folder / name).is_file():
            shutil.copyfile(parts[0].folder / name, target / Path(name).name)
    _reconcile_generation(own_tokenizers, target / GENERATION_FILE)


def _read_part(part: Part, base: BaseCheckpoint) -> Adapter:
    """Read a part, and refuse all but pairs. Its features do not tell what a tower's change is."""
    adapter = read_adapter(part.folder, base)
    updates = [*adapter.weights.all_updates, *(change.update for change in adapter.tower.values())]
    others = [values for update in updates for values in (update.gain, update.bias, update.whole)]
    others += [change.weight for change in adapter.tower.values()]
    if any(values is not None for values in others):
        raise _not_plain(part.name, "it has DoRA, a bias or a whole weight")
    return adapter


def _require_same_text(
    parts: Sequence[Part], tokenizers: Sequence[Tokenizer], base: Tokenizer
) -> None:
    """Refuse parts that read a request in different ways, since a blend has one way."""
    first, *others = map(partial(_text_settings, base=base), parts, tokenizers)
    for part, settings in zip(parts[1:], others, strict=True):
        for subject, value in settings.items():
            if value != first[subject]:
                raise AdapterError(
                    f'Its parts "{parts[0].name}" and "{part.name}" have different {subject}. '
                    "Register them with the same files for those, and blend them again."
                )


def _text_settings(part: Part, tokenizer: Tokenizer, base: Tokenizer) -> dict[str, Any]:
    templates = " ".join(filter(None, tokenizer.templates))
    processor = []
    if tokenizer.modality is not base.modality:
        files = (part.folder / name for name in PROCESSOR_FILES)
        processor = [file.read_bytes() for file in files if file.is_file()]
    return {
        "tokenizers": tokenizer.vocabulary.digest,
        "chat templates": tokenizer.templates,
        # Trainers choose a pad_token freely, which matters only if a template writes it.
        "special tokens": {k: v for k, v in tokenizer.special_tokens.items() if k in templates},
        "processors": processor,
    }


def _reconcile_generation(tokenizers: Sequence[Tokenizer], path: Path) -> None:
    """Rewrite the first part's generation config at `path`, where the parts disagree.

    The blend stops at every part's end tokens. Sampling defaults that differ yield to the base's.
    """
    first, *others = ((own.defaults, own.max_new_tokens) for own in tokenizers)
    agreed = all(defaults == first for defaults in others)
    end_ids = {end for tokenizer in tokenizers for end in tokenizer.end_ids}
    if not agreed or end_ids != tokenizers[0].end_ids:
        kept = read_json(path, AdapterError) if agreed and path.exists() else {}
        path.write_text(json.dumps(kept | {"eos_token_id": sorted(end_ids)}, indent=2))


def _module_terms(adapter: Adapter, weight: float, module: Module) -> list[_Term]:
    """One part's weighted pairs for a module that is no expert's."""
    updates = adapter.weights.updates
    found = [(site.rows, updates[site.number]) for site in module.sites if site.number in updates]
    if module.name in adapter.tower:
        update = adapter.tower[module.name].update
        if module.kind == "embedding" and update.a is not None and update.b is not None:
            update = Update(update.b.T, update.a.T, update.scale)  # It is held transposed.
        found = [(EVERY, update)]
    if not found:
        return []
    stacks = (
        (rows, [StackedUpdate((0,), u.a[None], u.b[None], u.scale)])
        for rows, u in found
        if u.a is not None and u.b is not None
    )
    return _terms(stacks, weight, 1, module.shape[1 if module.kind == "embedding" else 0])


def _expert_terms(adapter: Adapter, weight: float, parameter: FusedParameter) -> list[_Term]:
    """One part's weighted pairs for a fused parameter of experts."""
    updates = adapter.weights.expert_updates
    stacks = ((rows, updates[s.number]) for s, rows in parameter.rows() if s.number in updates)
    return _terms(stacks, weight, *parameter.shape[:2])


def _terms(
    sites: Iterable[tuple[Index, Sequence[StackedUpdate]]],
    weight: float,
    experts: int,
    outputs: int,
) -> list[_Term]:
    """Turn the updates of a weight's sites, each with its rows, into pairs for the whole weight."""
    terms: list[_Term] = []
    for rows, stacks in sites:
        pairs = [(s, s.a, s.b) for s in stacks if s.a is not None and s.b is not None]
        _, widest_a, widest_b = max(pairs, key=lambda pair: pair[1].shape[1])
        rank = widest_a.shape[1]
        all_a = torch.zeros(experts, *widest_a.shape[1:])
        site_b = torch.zeros(experts, *widest_b.shape[1:])
        for stack, a, b in pairs:
            all_a[list(stack.experts), : a.shape[1]] = (a.double() * (weight * stack.scale)).float()
            site_b[list(stack.experts), :, : a.shape[1]] = b.float()
        # The sites of a fused module usually share their A, and then need its rank only once.
        if not (terms and torch.equal(terms[-1].a, all_a)):
            terms.append(_Term(all_a, torch.zeros(experts, outputs, rank)))
        terms[-1].b[:, rows] = site_b
    return terms


def _join(terms: Sequence[_Term]) -> _Term:
    return _Term(torch.cat([a for a, _ in terms], dim=1), torch.cat([b for _, b in terms], dim=2))


class _PeftFolder:
    """Collects a blend's pairs under PEFT's keys, and writes them with a config that fits."""

    def __init__(self, base: BaseCheckpoint, adapters: Sequence[Adapter], limit: int) -> None:
        self._site_map, self._room = base.site_map, limit
        self._base_name = adapters[0].config.base_model_name_or_path
        names = [saved.name for a in adapters for saved in a.modules if not saved.is_foreign]
        self._names = {base.site_map.canonical(name): name for name in names}
        """A part's name for each module, by the canonical one."""
        self._example = next(
            (theirs for ours, theirs in self._names.items() if ours.startswith("model.layers.")),
            "model.language_model" if base.tower else "model",
        )
        """A part's name for some module of the decoder. The blend spells them all in that way."""
        self._tensors: dict[str, Tensor] = {}
        self._modules: dict[str, int] = {}
        """The rank of each entry of target_modules."""
        self._parameters: dict[str, int] = {}
        """The rank of each entry of target_parameters."""
        self._wrapped: set[str] = set()
        """The holders of experts that have a pair already."""

    def add_module(self, module: Module, term: _Term) -> None:
        name, a, b = self._spell(module.name), term.a[0], term.b[0]
        if any(site.spec.role == "router" for site in module.sites):  # Most are no linear layers.
            self._parameters[f"{name}.weight"] = len(a)
        else:
            self._modules[name] = len(a)
        if module.kind == "convolution":
            a = a.unflatten(1, module.shape[1:])
            b = b.reshape(*b.shape, *[1] * (a.ndim - 2))
        key = "lora_embedding_{}" if module.kind == "embedding" else "lora_{}.weight"
        self._add(name, key, a, b)

    def add_experts(self, parameter: FusedParameter, term: _Term) -> None:
        holder = self._spell(parameter.holder)
        self._parameters[f"{holder}.{parameter.attribute}"] = term.a.shape[1]
        name = f"{holder}.base_layer" if holder in self._wrapped else holder
        self._wrapped.add(holder)
        self._add(name, "lora_{}.weight", term.a.flatten(0, 1), term.b.permute(1, 2, 0).flatten(1))

    def _add(self, name: str, key: str, a: Tensor, b: Tensor) -> None:
        if not a.isfinite().all():
            raise AdapterError(f"Its weights are too large: they make {name} overflow float32.")
        self._room -= a.nbytes + b.nbytes
        if self._room < 0:
            raise AdapterTooLarge("Its pairs together pass the limit on an adapter's files.")
        for half, values in (("A", a), ("B", b)):
            self._tensors[f"base_model.model.{name}.{key.format(half)}"] = values.contiguous()

    def _spell(self, name: str) -> str:
        """The shortest of a module's names that begin most like the example.

        The head and the towers lie outside the decoder, and keep the names that a part gave them.
        """
        if not name.startswith("model."):
            return self._names.get(name, name)

        def distance(other: str) -> tuple[int, int]:
            words = zip(other.split("."), self._example.split("."), strict=False)
            return -sum(takewhile(bool, (ours == theirs for ours, theirs in words))), len(other)

        return min(self._site_map.spellings(name), key=distance)

    def write(self, target: Path) -> None:
        ranks = self._modules | self._parameters
        if not ranks:
            raise AdapterError("None of its parts changes the base.")
        [(usual, _)] = Counter(ranks.values()).most_common(1)
        others = {name: rank for name, rank in ranks.items() if rank != usual}
        config = {
            "peft_type": "LORA",
            "peft_version": _EXPERT_LAYOUT,
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self._base_name,
            "r": usual,
            "lora_alpha": usual,
            "rank_pattern": others,
            "alpha_pattern": others,
            "target_modules": sorted(self._modules),
            "target_parameters": sorted(self._parameters) or None,
        }
        (target / CONFIG_FILE).write_text(json.dumps(config, indent=2))
        save_file(self._tensors, target / WEIGHT_FILES[0], {"format": "pt"})
