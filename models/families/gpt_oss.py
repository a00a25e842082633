"""OpenAI's gpt-oss."""

from dataclasses import replace

from ...kernels.interface import ClampedSwiglu, Routing
from ..layers.experts import MixtureOfExperts
from ..spec import DecoderSpec
from .standard import (
    EXPERT_NAMES,
    FUSED_NAMES,
    LLAMA_NAMES,
    Config,
    in_layers,
    llama_like,
    with_mixers,
)

# transformers has no module for one expert. These are the names in Unsloth's 4-bit checkpoints.
_NAMES = LLAMA_NAMES | in_layers(
    sinks="self_attn.sinks",
    router="mlp.router",
    expert_gate="mlp.experts.gate_up_projs.{expert}",
    expert_up="mlp.experts.gate_up_projs.{expert}",
    expert_down="mlp.experts.down_projs.{expert}",
)
# Tinker's converter has a module for each of an expert's three projections.
_TINKER_NAMES = {role: EXPERT_NAMES[role] for role in FUSED_NAMES}


def gpt_oss(config: Config) -> DecoderSpec:
    config.hidden_act = "silu"  # The experts have their own activation, whatever this names.
    spec = with_mixers(llama_like(config), sinks=True)
    experts = MixtureOfExperts(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        activation=ClampedSwiglu(float(config.swiglu_alpha), float(config.swiglu_limit)),
        count=config.num_local_experts,
        # The softmax of the best scores is their part of the whole softmax, renormalized.
        routing=Routing(config.num_experts_per_tok, renormalize=True),
        bias=True,
        interleaved=True,
    )
    return replace(
        spec,
        layers=tuple(replace(layer, feed_forward=experts) for layer in spec.layers),
        names=_NAMES,
        fused_names=FUSED_NAMES,
        fused_transposed=True,
        part_names=_TINKER_NAMES,
        inner_renames=((".router.linear", ".router"),),  # Unsloth's, again.
    )
