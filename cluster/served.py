"""The base model as one server's settings describe it. The gateway and each replica open it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from ..models.adapter.report import Report, inspect_adapter
from ..models.base import Base
from ..models.errors import ModelError
from ..models.shard import Parallelism
from ..models.textfiles import read_text
from ..models.tokenizer import Tokenizers
from ..worker.scheduler import StepLimits
from ..worker.settings import GPU_STEP, EngineSettings
from ..worker.sizes import from_gib
from .settings import Settings


@dataclass(frozen=True)
class Served:
    settings: Settings
    base: Base
    tokenizers: Tokenizers

    @staticmethod
    def open(settings: Settings, folder: Path) -> "Served":
        file = settings.chat_template
        template = None if file is None else read_text(file, ModelError)
        base = Base(folder)
        return Served(settings, base, Tokenizers(folder, template, base.medium))

    def layers_fingerprint(self) -> str | None:
        """Tells a dense base from one with a fine-tune merged in, which `fingerprint` cannot.

        Quantizing moves weights further than such a merge does, so a quantized base has none.
        """
        if self.base.is_quantized:
            return None
        digest = hashlib.sha256()
        linear = [each for each in self.base.layout.modules.values() if each.kind == "linear"]
        for module in (*linear[:8], *linear[8:-8][:: len(linear) // 16 + 1], *linear[-8:]):
            # A model saved again in another 16-bit type keeps its signs.
            digest.update(self.base.weight(module)[:8].signbit().numpy().tobytes())
        return digest.hexdigest()[:16]

    def inspect(self, adapter: Path) -> Report:
        settings = self.settings
        return inspect_adapter(adapter, self.base, settings.model, self.tokenizers, settings.dtype)

    def engine_settings(self, threads: int = 1, gpu: bool = False) -> EngineSettings:
        settings = self.settings
        return EngineSettings(
            dtype=settings.dtype,
            quantization=settings.quantization,
            kernels=settings.kernels,
            cpu_isa=settings.cpu_isa,
            logprobs_mode=settings.logprobs_mode,
            max_loras=settings.max_loras,
            max_heads=min(settings.max_heads, settings.max_loras),
            max_model_len=settings.max_model_len,
            max_image_tokens=settings.max_image_tokens,
            parallelism=Parallelism(settings.tensor_parallel_size, settings.pipeline_parallel_size),
            threads=threads,
            kv_cache_bytes=from_gib(settings.kv_cache_gib),
            adapter_cache_bytes=from_gib(settings.adapter_cache_gib),
            memory_share=1 / settings.most_replicas,
            gpu_memory_utilization=settings.gpu_memory_utilization,
            step=GPU_STEP if gpu else StepLimits(),
        )
