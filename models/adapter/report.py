"""Builds the report on an accepted adapter: its features, its size and warnings for its owner."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ...kernels.weights import AdapterWeights, DType, Footprint, StackedUpdate, Update
from ..checkpoint.base import BaseCheckpoint
from ..checkpoint.textfiles import read_json, read_text
from ..errors import AdapterError
from ..tasks.task import TaskName
from ..text.tokenizer import Tokenizer, Tokenizers
from .folder import GENERATION_FILE, TEMPLATE_FILES
from .loader import Adapter
from .methods.pissa import subtracting_init
from .registration.checks import read_new_adapter, refuse_wholes_beyond_float16
from .registration.tasks import task_warnings
from .registration.virtual_tokens import refuse_unfit_virtual_tokens
from .starts.start import Start

_UNAPPLIED = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": None,
    "stop_strings": None,
    "suppress_tokens": None,
    "typical_p": 1,
}
"""Generation settings that only transformers applies, each with the value that changes nothing."""


@dataclass(frozen=True)
class Report:
    """What registration learns of an adapter that is accepted."""

    task: TaskName
    features: tuple[str, ...]
    """The kinds of change that the adapter makes, as docs/adapters.md names them."""
    warnings: tuple[str, ...]
    lora_ranks: tuple[int, ...]
    vocab_size: int
    footprint: Footprint
    """The adapter's memory under the dtype that it was inspected for."""
    both_footprints: tuple[Footprint, Footprint]
    """The adapter's memory under a 16-bit dtype and under float32, which the registry stores."""
    starts: tuple[Start, ...]
    """The starting pairs that must be worked out before the adapter can be loaded."""

    @property
    def memory_bytes(self) -> int:
        return Footprint.total([self.footprint])


def inspect_adapter(
    folder: Path,
    base: BaseCheckpoint,
    base_name: str,
    tokenizers: Tokenizers,
    dtype: DType,
    context: int | None = None,
) -> Report:
    """Check a new adapter, and return its report. Raises AdapterError.

    This reads all that a replica will read, so that a bad adapter is refused at registration.
    `context` is the server's limit on a sequence's length, if that is below the base's own.
    """
    adapter, tokenizer = read_new_adapter(folder, base), tokenizers.for_adapter(folder)
    tokenizers.try_templates(tokenizer)
    weights = adapter.weights
    if dtype == "float16":
        refuse_wholes_beyond_float16(weights)
    refuse_unfit_virtual_tokens(tokenizer.task.virtual_tokens, weights, base.spec, dtype, context)
    added = _added_tokens(tokenizer, tokenizers.base)
    routers = _whole_routers(adapter, base)
    pairs = _without(weights, routers | adapter.gain_sites)
    updates = (*pairs, *(change.update for change in adapter.tower.values()))
    warnings = [*_warnings(adapter, base, base_name, tokenizer, added)]
    warnings += task_warnings(folder, adapter, base, tokenizer)
    template = folder / TEMPLATE_FILES[0]
    if template.is_file() and not read_text(template, AdapterError):
        warnings.append(f"Its {template.name} is empty, so the base's template is used.")
    unapplied = _unapplied_settings(folder / GENERATION_FILE)
    if unapplied and adapter.task == "generate":
        warnings.append(
            f"Its {GENERATION_FILE} sets {', '.join(unapplied)}, which is not applied here, so its "
            "answers can differ from those of transformers' generate."
        )
    return Report(
        task=adapter.task,
        features=tuple(_features(adapter, base, tokenizer, tokenizers.base, added)),
        warnings=tuple(warnings),
        lora_ranks=tuple(sorted({u.a.shape[-2] for u in updates if u.a is not None})),
        vocab_size=weights.vocab_size,
        footprint=adapter.footprint(dtype),
        both_footprints=(adapter.footprint("auto"), adapter.footprint("float32")),
        starts=tuple(adapter.starts),
    )


def _whole_routers(adapter: Adapter, base: BaseCheckpoint) -> set[int]:
    """The sites of the routers that the adapter trained whole. Their updates are not LoRA's."""
    site_map = base.site_map
    wholes = (s.name for s in adapter.modules if "weight" in s.tensors and "a" not in s.tensors)
    modules = filter(None, (site_map.modules.get(site_map.canonical(name)) for name in wholes))
    sites = (site for module in modules for site in module.sites if site.spec.in_router)
    return {site.number for site in sites} & adapter.weights.updates.keys()


def _without(weights: AdapterWeights, sites: set[int]) -> list[Update | StackedUpdate]:
    """All of the adapter's updates but those of `sites`."""
    kept = {site: update for site, update in weights.updates.items() if site not in sites}
    stacks = {site: held for site, held in weights.expert_updates.items() if site not in sites}
    return replace(weights, updates=kept, expert_updates=stacks).all_updates


def _unapplied_settings(generation: Path) -> list[str]:
    """The settings in a generation_config.json that transformers applies and lorafleet does not."""
    saved = read_json(generation, AdapterError) if generation.is_file() else {}
    return [name for name, idle in _UNAPPLIED.items() if (saved.get(name) or idle) != idle]


def _added_tokens(tokenizer: Tokenizer, original: Tokenizer) -> dict[int, str]:
    """The adapter's tokens, by id, that the base's tokenizer lacks or gives another id."""
    if tokenizer.vocabulary is original.vocabulary:
        return {}
    known = original.vocabulary.core.get_vocab()
    tokens = tokenizer.vocabulary.core.get_vocab()
    return {index: text for text, index in tokens.items() if known.get(text) != index}


def _features(
    adapter: Adapter,
    base: BaseCheckpoint,
    tokenizer: Tokenizer,
    original: Tokenizer,
    added: dict[int, str],
) -> Iterator[str]:
    """The names of the kinds of change that the adapter holds.

    `original` is the base's tokenizer.
    """
    weights, site_map = adapter.weights, base.site_map
    routers = _whole_routers(adapter, base)
    convolutions = {s.number for s in site_map.sites.values() if s.spec.kind == "convolution"}
    norms = {s.number for s in site_map.sites.values() if s.spec.kind == "norm"}
    updates = _without(weights, {*routers, *convolutions, *adapter.gain_sites})
    embeddings = [site for site in site_map.sites.values() if site.spec.kind == "embedding"]
    virtual = tokenizer.task.virtual_tokens
    held = {
        "lora": any(u.a is not None for u in updates),
        "pissa": subtracting_init(adapter.config) == "pissa",
        "olora": subtracting_init(adapter.config) == "olora",
        "rslora": adapter.config.use_rslora,
        "dora": any(u.a is not None and u.gain is not None for u in updates),
        "biases": any(u.bias is not None for u in updates),
        "norms": not norms.isdisjoint(weights.updates.keys() - adapter.gain_sites),
        "convolutions": not convolutions.isdisjoint(weights.updates),
        "expert_lora": any(isinstance(u, StackedUpdate) and u.a is not None for u in updates),
        "whole_linear": any(u.whole is not None for u in updates),
        "whole_routers": bool(routers),
        "tower": bool(adapter.tower),
        "embedding_lora": any(site.number in weights.updates for site in embeddings),
        "embedding_rows": sum(len(change.row_ids) for change in weights.embeddings) > virtual,
        "virtual_tokens": virtual > 0,
        "whole_embedding": any(change.whole for change in weights.embeddings),
        "head_lora": weights.update_at(site_map.head.sites[0].number).a is not None,
        "head_rows": len(weights.head.row_ids) > 0,
        "whole_head": weights.head.whole is not None,
        "resized_vocabulary": weights.vocab_size != base.spec.vocab_size,
        "added_tokens": bool(added),
        "chat_template": tokenizer.templates != original.templates,
        "end_tokens": tokenizer.end_ids != original.end_ids,
        "sampling_defaults": tokenizer.defaults != original.defaults,
        "processor": tokenizer.modality is not original.modality,
    }
    if adapter.config.FEATURE:
        yield adapter.config.FEATURE
    yield from (feature for feature, present in held.items() if present)


def _warnings(
    adapter: Adapter,
    base: BaseCheckpoint,
    base_name: str,
    tokenizer: Tokenizer,
    added: dict[int, str],
) -> Iterator[str]:
    """Yield warnings about what may surprise the adapter's owner, but is no reason to refuse."""
    config, weights = adapter.config, adapter.weights
    yield from _other_base(str(config.base_model_name_or_path or ""), base, base_name)
    biases = [saved.keys["b_bias"] for saved in adapter.modules if "b_bias" in saved.tensors]
    if biases and not config.lora_bias:
        yield (
            f"{len(biases)} bias differences, such as {biases[0]}, are applied although "
            "lora_bias is not set. PEFT drops them; applying them restores the fine-tune that "
            "mergekit read."
        )
    if not config.use_dora and any("magnitude" in saved.tensors for saved in adapter.modules):
        yield "It holds lora_magnitude_vector tensors without use_dora, and is served as DoRA."
    yield from _idle_modules(adapter, base)
    costly = adapter.gain_sites & weights.whole_sites
    if costly:
        yield (
            f"Its gains on the inputs of feedforward_modules make it hold {len(costly)} matrices "
            "whole, which takes their memory. A gain on the inputs of down_proj takes none."
        )
    if tokenizer.modality and tokenizer.modality.refusal:
        yield tokenizer.modality.refusal
    elif reason := tokenizer.task.why_text_only(base.spec.tower) or config.why_text_only(adapter):
        yield reason
    yield from _assumptions(adapter)
    if any(u.a is not None and not u.scale for u in weights.all_updates):
        cause = (
            "alpha_pattern gives pairs a lora_alpha of" if config.lora_alpha else "lora_alpha is"
        )
        yield (
            f"Its {cause} 0, which scales those pairs to nothing, as in PEFT. Set the value that "
            "it was trained with. If that was 0, they learned nothing: train it with another."
        )
    elif not (adapter.tower or adapter.task_head) and _changes_nothing(weights, base):
        yield "Its weights are untrained: they change nothing in the base."
    if weights.vocab_size < min(base.spec.vocab_size, tokenizer.vocabulary.core.get_vocab_size()):
        yield (
            f"Its tables have only {weights.vocab_size} rows, fewer than its tokenizer has tokens. "
            "It may have been made for another base; a prompt with a later token is refused."
        )
    trained = set(weights.embedding.row_ids.tolist())
    whole = weights.embedding.whole is not None
    bare = sorted(i for i in added if i >= weights.vocab_size or not (whole or i in trained))
    if bare:
        yield (
            f'{len(bare)} added tokens, such as "{added[bare[0]]}", have no saved embedding rows. '
            "They use the base's rows, and a prompt with one past the table's end is refused."
        )


def _idle_modules(adapter: Adapter, base: BaseCheckpoint) -> Iterator[str]:
    """Yield warnings about the adapter's tensors for modules that are not run."""
    spec, on_tower, dropped = base.spec, False, []
    for saved in adapter.modules:
        name = base.site_map.canonical(saved.name)
        if not name.startswith(spec.unused):
            on_tower |= name.startswith(spec.unserved)
        elif "b" not in saved.tensors or saved.tensors["b"].any():
            dropped.append(name)
    if on_tower and spec.tower is None:
        yield "Its tensors on the vision tower are untrained, and change nothing."
    if dropped:
        yield (
            f"Its changes to modules such as {dropped[0]} are dropped, since no answer to a text "
            "or an image depends on those."
        )


def _assumptions(adapter: Adapter) -> Iterator[str]:
    """Yield warnings where PEFT's default is assumed, though the trainer may have used another."""
    config = adapter.config
    if adapter.mean_rows:
        yield (
            f"It has no per-layer embeddings for {adapter.mean_rows} added tokens, so they take "
            "the mean of the base's, as resize_token_embeddings gives them by default. Under "
            "mean_resizing=False, training saw random rows instead, which PEFT did not save. To "
            "train and save them, name embed_tokens_per_layer in trainable_token_indices."
        )
    if "lora_alpha" in config.FROM_LORA - config.model_fields_set:
        yield (
            f"It sets no lora_alpha, so it is served with PEFT's default of {config.lora_alpha}. "
            "If it was trained with another, set that."
        )
    unmarked = any(packing.order is None for packing in adapter.packings.values())
    if unmarked and "unsloth" in str(config.base_model_name_or_path).lower():
        yield (
            "It names a base of Unsloth's, and its experts are read in PEFT's layout. If Unsloth "
            'trained it before September 2026, set lora_B_layout to "grouped_by_expert".'
        )


def _changes_nothing(weights: AdapterWeights, base: BaseCheckpoint) -> bool:
    tables = any(c.whole or len(c.row_ids) for c in weights.table_changes)
    updates = any(
        u.gain is not None
        or u.whole is not None
        or (u.b is not None and u.scale and u.b.any())
        or (u.bias is not None and u.bias.any())
        for u in weights.all_updates
    )
    return not (tables or updates) and weights.vocab_size == base.spec.vocab_size


def _other_base(named: str, base: BaseCheckpoint, base_name: str) -> Iterator[str]:
    """A warning if the adapter names another base than this one.

    Only the base's own name counts, since a fine-tune inherits its parent's `_name_or_path`.
    """
    name = _model_name(named)
    if not name or name in (_model_name(base_name), _model_name(str(base.folder))):
        return
    warning = f'It names "{named}" as its base, and the base here is "{base_name}". Its shapes fit.'
    if name == _model_name(str(base.config.get("_name_or_path") or "")):
        warning += (
            " The _name_or_path in the base's config.json is that name, so the base is either a "
            "copy of that model or a fine-tune of it. On a fine-tune, the adapter's answers differ."
        )
    yield warning


def _model_name(name_or_path: str) -> str:
    """The last part of a model's hub name or path, in lower case.

    For a folder in the hub's cache, the result is the name of its repository.
    """
    parts = [part for part in re.split(r"[/\\]", name_or_path.lower()) if part not in ("", ".")]
    match parts:
        case [*_, folder, "snapshots", _] | [*_, folder]:
            return folder.rpartition("--")[2]
    return ""
