"""PEFT's pairs over a layer's fused experts, as one ordinary pair for each expert."""

from collections.abc import Iterator
from dataclasses import replace

from ...kernels.weights import Update
from ..base import Base
from ..errors import AdapterError
from ..layout import Place
from .config import AdapterConfig
from .keys import Saved
from .lowrank import read_pair, require_pair, select_outputs


def fused_layers(base: Base) -> dict[str, int]:
    """The modules under which PEFT saves such pairs, with their layers."""
    if base.spec.experts is None:
        return {}
    holder = base.spec.names["expert_gate"].partition(".{expert}")[0]
    return {
        holder.format(layer=index) + nesting: index
        for index, layer in enumerate(base.spec.layers)
        if layer.has_experts
        for nesting in ("", ".base_layer")  # A second adapted parameter wraps the first.
    }


def split_experts(
    saved: Saved, layer: int, config: AdapterConfig, base: Base
) -> Iterator[tuple[int, Update]]:
    """Yield each site's update. A is [expert, rank, in] and B is [out, rank, expert], flattened."""
    experts, hidden = base.spec.experts, base.spec.hidden_size
    saved.allow_only("a", "b")
    a, b = require_pair(saved)
    assert experts is not None and a is not None and b is not None
    if a.ndim != 2 or b.ndim != 2 or len(a) % experts.count or b.shape[1] % experts.count:
        raise AdapterError(
            f"It was made for another base: the shapes of {saved.keys['a']} and its partner do not "
            f"divide among {experts.count} experts."
        )
    # The key does not name the parameter, but the two differ in shape.
    if a.shape[1] == experts.size and len(b) == hidden:
        parameter, roles, outputs, inputs = "down_proj", ["expert_down"], hidden, experts.size
    else:
        parameter, roles = "gate_up_proj", ["expert_gate", "expert_up"]
        outputs, inputs = 2 * experts.size, hidden
    target = f"{saved.name.removesuffix('.base_layer')}.{parameter}"
    a, b = a.unflatten(0, (experts.count, -1)), b.unflatten(1, (-1, experts.count))
    first = read_pair(
        replace(saved, tensors={"a": a[0], "b": b[..., 0]}), config, target, outputs, inputs
    )
    size = outputs // len(roles)
    for expert in range(experts.count):
        update = replace(first, a=a[expert], b=b[..., expert])
        for index, role in enumerate(roles):
            site = base.layout.sites[Place(role, layer, expert)]
            yield site.number, select_outputs(update, slice(index * size, (index + 1) * size))
