"""PiSSA and OLoRA, which train a LoRA pair that was first cut out of the base's weight.

On loading, PEFT takes the starting pair (A0, B0) from each adapted weight W again, and subtracts
it. So the layer's weight is W + s * (B @ A - B0 @ A0), which is plain LoRA of twice the rank.
`starts/` works the starting pairs out, and keeps them.

An embedding has no starting pair. Nor does a module whose weight was saved, as the head's is by
default: that weight is what remained, and replaces the base's.
"""

from collections.abc import Mapping

import torch

from ...checkpoint.base import BaseCheckpoint
from ...errors import AdapterError
from ..config import AdapterConfig
from ..keys import Saved
from ..lowrank import require_pair
from ..starts.start import FindStart, Init, Start


def subtracting_init(config: AdapterConfig) -> Init | None:
    """Which of the two initializations the config names, in the spellings that PEFT takes."""
    if str(config.peft_type).upper() != "LORA":  # AdaLoRA has the field, and takes these as true.
        return None
    if config.init_lora_weights == "pissa":
        return "pissa"
    return "olora" if str(config.init_lora_weights).lower() == "olora" else None


def subtract_starts(
    modules: Mapping[str, Saved], config: AdapterConfig, base: BaseCheckpoint, find: FindStart
) -> list[Start]:
    """Fold each module's starting pair into its trained pair, and return the starts that it took.

    `modules` is keyed by canonical name. Raises AdapterError.
    """
    init, starts = subtracting_init(config), []
    if init is None:
        return []
    for name, saved in modules.items():
        module = base.site_map.modules.get(name) or base.tower.get(name)
        if "a" not in saved.tensors or "weight" in saved.tensors:
            continue
        if module and module.kind == "embedding":
            continue
        if module is None or module.kind not in ("linear", "head"):
            raise AdapterError(
                f'Its init_lora_weights is "{init}", which PEFT applies only to linear layers, and '
                f"{saved.any_key} is on no linear layer that is served."
            )
        if module.kind == "head" and base.tied:
            _require_remainder(modules.get(base.site_map.embedding.name), init, config)
            continue
        target = config.target_name(saved.name)
        # A decomposition has no more components than the weight's shorter side, whatever r is.
        start = Start(init, module, min(config.lora_rank(target), *module.shape))
        _subtract(saved, start, config.scale(target), find)
        starts.append(start)
    return starts


def _require_remainder(embedding: Saved | None, init: Init, config: AdapterConfig) -> None:
    """Refuse a pair on a tied head, unless the rewritten table was saved as the embedding."""
    if not embedding or "weight" not in embedding.tensors or config.saves_copy_of(embedding.name):
        raise AdapterError(
            f'Its init_lora_weights is "{init}", which rewrote the table that the head shares with '
            "the embedding, and that table is missing. Save the adapter with "
            "save_pretrained(..., save_embedding_layers=True)."
        )


def _subtract(saved: Saved, start: Start, scale: float, find: FindStart) -> None:
    """Replace the module's pair with one of twice the rank, whose product is B @ A - B0 @ A0."""
    a, b = require_pair(saved)
    assert a is not None and b is not None
    outputs, inputs = start.module.shape
    saved.expect("a", len(a), inputs)
    saved.expect("b", outputs, b.shape[-1])
    if not len(a) == b.shape[1] == start.rank:
        raise AdapterError(
            f"Its config gives {saved.name} the rank {start.rank}, but {saved.keys['a']} has the "
            f"shape {list(a.shape)} and its partner {list(b.shape)}."
        )
    if start.init == "pissa" and scale <= 0:
        raise AdapterError(
            f'Its init_lora_weights is "pissa", which divides by the root of the scale, and its '
            f"lora_alpha gives {saved.name} the scale {scale:g}."
        )
    a, b, (a0, b0) = a.float(), b.float(), find(start)
    # B @ A and B0 @ A0 are large and nearly equal. B @ (A - A0) + (B - B0) @ A0 is their difference
    # in terms as small as the change itself, which therefore survives rounding to 16 bits. That
    # needs the signs that training started with, which a decomposition leaves open.
    signs = torch.where((a * a0).sum(1) < 0, -1.0, 1.0)
    factors = signs * scale**-0.5 if start.init == "pissa" else signs
    a0, b0 = a0 * factors[:, None], b0 * factors
    saved.tensors |= {"a": torch.cat([a - a0, a0]), "b": torch.cat([b, b - b0], dim=1)}
    saved.any_rank = True
