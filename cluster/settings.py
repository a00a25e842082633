"""Every setting of a server. The command line and docs/settings.md are made from this model."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from .names import name_fault

Count = Annotated[int, Field(ge=1)]
Gibibytes = Annotated[float, Field(gt=0)]


class Settings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    model: str = Field(min_length=1, description="The base model: a hub name or a folder.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(
        8000, ge=0, le=65535, description="The port to listen on; 0 picks a free one."
    )
    served_model_name: str | None = Field(
        None,
        min_length=1,
        description="The `model` value that selects the base. By default, MODEL.",
    )
    revision: str | None = Field(None, description="The branch, tag or commit of a hub model.")
    chat_template: Path | None = Field(
        None, description="A Jinja file that replaces the base's chat template."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="`float32` is exact: activations and the KV cache are never rounded. The "
        "others are fast, and name the type of the KV cache and of float32 weights.",
    )
    quantization: Literal["none", "int8", "int4"] = Field(
        "none", description="Quantize a dense base while it loads. Adapters are never quantized."
    )
    kernels: Literal["auto", "cpu", "triton", "reference"] = Field(
        "auto",
        description="`auto` is Triton on a GPU, else the native CPU kernels if they were built, "
        "else the reference. With `TRITON_INTERPRET=1`, `triton` runs without a GPU.",
    )
    cpu_isa: Literal["auto", "avx512", "avx2", "portable"] = Field(
        "auto",
        description="The CPU kernels' instruction set. `auto` is the fastest that runs here.",
    )
    replicas: Count = Field(1, description="Copies of the base. They divide the cores and memory.")
    tensor_parallel_size: Count = Field(
        1, description="Ranks that divide each layer's weights between them, in each replica."
    )
    pipeline_parallel_size: Count = Field(
        1, description="Stages that divide the layers between them. They take turns."
    )
    max_loras: Count = Field(16, description="Adapters in device slots, for each replica.")
    max_heads: int = Field(
        4,
        ge=0,
        description="How many of those slots may carry a whole `lm_head` or embedding.",
    )
    max_model_len: Count | None = Field(
        None,
        description="The most tokens in a prompt and its answer. By default, the model's limit.",
    )
    kv_cache_gib: Gibibytes | None = Field(
        None,
        description="Each replica's KV cache. By default 30% of the memory left beside the "
        "weights, up to 4 GiB, and always enough for one request of full length.",
    )
    adapter_cache_gib: Gibibytes | None = Field(
        None, description="Each replica's memory for adapters. By default, half of what is left."
    )
    gpu_memory_utilization: float = Field(
        0.9,
        gt=0,
        le=1,
        description="The share of a GPU's free memory for weights, KV pages and slots.",
    )
    adapter: list[str] = Field(
        [],
        description="NAME=FOLDER, registered at start; repeatable. It changes nothing if the name "
        "has ever had that content, so a restart never undoes a rollback.",
    )
    adapter_root: list[Path] = Field(
        [], description="A folder from which HTTP callers may register adapters; repeatable."
    )
    data_dir: Path | None = Field(
        None,
        description="Holds the embedded Redis and the adapter store. By default, one folder for "
        "each base in the user's data folder.",
    )
    redis_url: str | None = Field(None, description="A Redis to use in place of the embedded one.")

    @property
    def base_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def startup_adapters(self) -> list[tuple[str, Path]]:
        pairs = (each.partition("=") for each in self.adapter)
        return [(name, Path(source).expanduser()) for name, _, source in pairs]

    @model_validator(mode="after")
    def _check_adapters(self) -> Self:
        for each in self.adapter:
            name, _, source = each.partition("=")
            if not source:
                raise ValueError(f'--adapter takes NAME=FOLDER, and got "{each}".')
            if fault := name_fault(name, self.base_name):
                raise ValueError(f"--adapter: {fault}")
        return self
