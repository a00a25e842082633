"""How an engine is set up."""

from dataclasses import dataclass, field

from ..kernels.choose import Kernels, Sizes, choose_backend
from ..kernels.cpu.library import InstructionSet
from ..kernels.errors import KernelsUnavailable
from ..kernels.interface import AnyBackend
from ..kernels.weights import DType
from ..models.base import Base
from ..models.errors import ModelError
from ..models.loading import Quantization
from ..models.shard import Parallelism
from .request import LogprobsMode
from .scheduler import StepLimits

GPU_STEP = StepLimits(tokens=2048, sequences=128, context=16384)


@dataclass(frozen=True)
class EngineSettings:
    dtype: DType = "auto"
    quantization: Quantization = "none"
    kernels: Kernels = "auto"
    cpu_isa: InstructionSet = "auto"
    max_loras: int = 16
    max_heads: int = 4
    max_model_len: int | None = None
    max_image_tokens: int | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"
    parallelism: Parallelism = field(default_factory=Parallelism)
    threads: int = 1
    """For each rank."""
    kv_cache_bytes: int | None = None
    adapter_cache_bytes: int | None = None
    memory_share: float = 1.0
    """Of the machine's free memory, when several engines run on it."""
    gpu_memory_utilization: float = 0.9
    step: StepLimits = field(default_factory=StepLimits)

    def backend(self, base: Base, rank: int = 0) -> AnyBackend:
        sites, step = len(base.layout.sites), self.step
        sizes = Sizes(self.max_loras, sites, self.threads, step.tokens, step.sequences)
        try:
            return choose_backend(self.kernels, self.cpu_isa, self.dtype, sizes, rank)
        except KernelsUnavailable as cause:
            raise ModelError(f"The kernels that were asked for cannot run: {cause}.") from cause
