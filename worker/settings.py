"""The settings with which an engine starts."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ..kernels.cpu.library import InstructionSet
from ..kernels.errors import KernelsUnavailable
from ..kernels.interface import AnyBackend
from ..kernels.select import Kernels, Sizes, choose_backend
from ..kernels.weights import DType
from ..models.checkpoint.base import Architecture, BaseCheckpoint
from ..models.checkpoint.load import Quantization, quantized_bits
from ..models.errors import ModelError
from ..models.parallel import Parallelism
from .engine.request import LogprobsMode
from .scheduler.scheduler import StepLimits
from .sizes import from_gib

GPU_STEP = StepLimits(tokens=2048, sequences=128, context=16384)


@dataclass(frozen=True)
class EngineSettings:
    """All that an engine is told at its start. Most fields are the flags of the same name."""

    dtype: DType = "auto"
    quantization: Quantization = "none"
    kernels: Kernels = "auto"
    cpu_isa: InstructionSet = "auto"
    may_use_gpu: bool = True
    """Whether a GPU may be used. It is False where the machine's GPUs belong to others."""
    max_loras: int = 16
    max_heads: int = 4
    max_model_len: int | None = None
    """The context length. By default, the longest that leaves adapters their share of memory."""
    agree_on_context: Callable[[int], int] | None = None
    """A callback that maps this engine's default context length to the one all replicas share."""
    max_image_tokens: int | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"
    parallelism: Parallelism = field(default_factory=Parallelism)
    threads: int = 1
    """The number of threads for each rank's CPU kernels."""
    kv_cache_bytes: int | None = None
    adapter_cache_bytes: int | None = None
    memory_share: float = 1.0
    """The engine's share of the machine's free memory, when several engines run there."""
    gpu_memory_utilization: float = 0.9
    step: StepLimits = field(default_factory=StepLimits)

    @classmethod
    def build(
        cls,
        *,
        gpu: bool,
        kv_cache_gib: float | None,
        adapter_cache_gib: float | None,
        **fields: Any,
    ) -> Self:
        """Build the settings from a server's flags or `LLM`'s arguments, and derive the rest.

        `gpu` says whether the engine will run on a GPU. `fields` are passed to the constructor.
        """
        given = cls(**fields)
        return replace(
            given,
            may_use_gpu=gpu,
            max_heads=min(given.max_heads, given.max_loras),
            kv_cache_bytes=from_gib(kv_cache_gib),
            adapter_cache_bytes=from_gib(adapter_cache_gib),
            step=GPU_STEP if gpu else StepLimits(),
        )

    def check(self, base: Architecture) -> None:
        """Raise ModelError for a setting that this base rules out on any machine."""
        if (self.max_model_len or 0) > (limit := base.spec.max_length):
            raise ModelError(
                f"--max-model-len is {self.max_model_len}, but the model's limit is {limit}."
            )
        self.parallelism.shard(base.spec, 0)
        quantized_bits(base, self.quantization)

    def backend(self, base: BaseCheckpoint, rank: int = 0) -> AnyBackend:
        sites, step = len(base.site_map.sites), self.step
        sizes = Sizes(self.max_loras, sites, self.threads, step.tokens, step.sequences)
        try:
            return choose_backend(
                self.kernels, self.cpu_isa, self.dtype, sizes, rank, self.may_use_gpu
            )
        except KernelsUnavailable as cause:
            raise ModelError(f"The kernels that were asked for cannot run: {cause}.") from cause
