"""Finds and opens the base model from a server's settings, for the gateway and each replica."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..models.adapter.report import Report, inspect_adapter
from ..models.checkpoint.base import Architecture, BaseCheckpoint
from ..models.checkpoint.hub import check_configs, locate_model
from ..models.checkpoint.textfiles import read_text
from ..models.errors import ModelError
from ..models.parallel import Parallelism
from ..models.text.tokenizer import Tokenizers
from ..worker.settings import EngineSettings
from .settings import Settings


@dataclass(frozen=True)
class ServedModel:
    """An open base with its tokenizers, and the settings under which it is served."""

    settings: Settings
    base: BaseCheckpoint
    tokenizers: Tokenizers

    @staticmethod
    def open(settings: Settings, folder: Path) -> "ServedModel":
        """Open the base whose files are in `folder`."""
        return ServedModel.of(settings, BaseCheckpoint(folder))

    @staticmethod
    def of(settings: Settings, base: BaseCheckpoint) -> "ServedModel":
        """Add the tokenizers to a base that is already open."""
        tokenizers = Tokenizers(base.folder, read_chat_template(settings), base.modality)
        return ServedModel(settings, base, tokenizers)

    def layers_fingerprint(self) -> str | None:
        return self.base.layers_fingerprint()

    def inspect(self, adapter: Path) -> Report:
        """Check the adapter in that folder against this base. Raises AdapterError."""
        settings = self.settings
        return inspect_adapter(
            adapter,
            self.base,
            settings.model,
            self.tokenizers,
            settings.dtype,
            settings.max_model_len,
        )


def locate_base(
    settings: Settings, require_room: Callable[[Settings, Architecture], None] | None = None
) -> Path:
    """The base's folder, after downloading the base if the model is a hub name.

    A base that the settings rule out is refused before its weights are downloaded. A caller that
    knows the replicas' machine passes `require_room`, which can refuse a base that does not fit,
    also before the download.
    """

    def check(folder: Path) -> None:
        architecture = check_configs(folder, read_chat_template(settings))
        engine_settings(settings).check(architecture)
        if require_room:
            require_room(settings, architecture)

    return locate_model(settings.model, settings.revision, check)


def read_chat_template(settings: Settings) -> str | None:
    """The text of the operator's own chat template, if the settings name one."""
    file = settings.chat_template
    return None if file is None else read_text(file, ModelError)


def engine_settings(settings: Settings, threads: int = 1, gpu: bool = False) -> EngineSettings:
    """Convert the server's settings to the settings of one replica's engine."""
    return EngineSettings.build(
        dtype=settings.dtype,
        quantization=settings.quantization,
        kernels=settings.kernels,
        cpu_isa=settings.cpu_isa,
        gpu=gpu,
        logprobs_mode=settings.logprobs_mode,
        stream_interval_ms=settings.stream_interval_ms,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        max_loras=settings.max_loras,
        max_heads=settings.max_heads,
        max_model_len=settings.max_model_len,
        max_image_tokens=settings.max_image_tokens,
        parallelism=Parallelism(settings.tensor_parallel_size, settings.pipeline_parallel_size),
        threads=threads,
        kv_cache_gib=settings.kv_cache_gib,
        adapter_cache_gib=settings.adapter_cache_gib,
        memory_share=1 / settings.most_replicas,
        gpu_memory_utilization=settings.gpu_memory_utilization,
    )
