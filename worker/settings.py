"""How an engine is set up."""

from dataclasses import dataclass, field

from ..kernels.choose import Kernels, choose_backend
from ..kernels.cpu.library import InstructionSet, KernelsUnavailable
from ..kernels.interface import AnyBackend
from ..kernels.weights import DType
from ..models.base import Base
from ..models.errors import ModelError
from ..models.loading import Quantization
from ..models.shard import Parallelism
from .scheduler import StepLimits


@dataclass(frozen=True)
class EngineSettings:
    dtype: DType = "auto"
    quantization: Quantization = "none"
    kernels: Kernels = "auto"
    cpu_isa: InstructionSet = "auto"
    max_loras: int = 16
    max_heads: int = 4
    max_model_len: int | None = None
    parallelism: Parallelism = field(default_factory=Parallelism)
    threads: int = 1
    """For each rank."""
    kv_cache_bytes: int | None = None
    adapter_cache_bytes: int | None = None
    memory_share: float = 1.0
    """Of the machine's free memory, when several engines run on it."""
    step: StepLimits = field(default_factory=StepLimits)

    def backend(self, base: Base) -> AnyBackend:
        sizes = {"slots": self.max_loras, "sites": len(base.layout.sites), "threads": self.threads}
        try:
            return choose_backend(self.kernels, self.cpu_isa, self.dtype, **sizes)
        except KernelsUnavailable as cause:
            raise ModelError(f"The kernels that were asked for are missing: {cause}.") from cause
