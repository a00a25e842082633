"""Every setting of a server. The command line and docs/settings.md are made from this model.

This module imports no torch, so that `lorafleet --help` is quick. That is why it spells out choices
that lower layers also declare; a test keeps them equal.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from ..models.limits import LIMITS
from ..worker.step_flags import check_step_flags
from .names import name_fault

SECRETS = {
    "api_key": "LORAFLEET_API_KEY",
    "admin_key": "LORAFLEET_ADMIN_KEY",
    "redis_url": "LORAFLEET_REDIS_URL",
}
"""The secret settings, each with the environment variable that may give it.

No replica or child process gets them.
"""


def take_secrets() -> dict[str, str]:
    """Remove the secrets' variables from the environment, and return them.

    Child processes would otherwise inherit them.
    """
    return {name: os.environ.pop(name) for name in SECRETS.values() if name in os.environ}


def _key(text: str) -> str:
    """Check a key, and strip the line break that one from a file often ends in."""
    key = text.strip()
    longest = LIMITS.gateway.key_characters
    if len(key) > longest or not re.fullmatch(r"[ -~]+", key):
        raise ValueError(f"a key has 1 to {longest:,} printable ASCII characters.")
    return key


def _origin(text: str) -> str:
    """Check an origin, and write it as a browser does: in lower case, with no default port."""
    origin = text.strip().lower().removesuffix("/")
    form = r"\*|[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?"
    if not re.fullmatch(form, origin, re.ASCII):
        raise ValueError(f'it takes SCHEME://HOST[:PORT] in ASCII, with no path, and got "{text}".')
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


Key = Annotated[str, AfterValidator(_key)]
Origins = Annotated[list[str], AfterValidator(lambda given: [*map(_origin, given)])]
Count = Annotated[int, Field(ge=1)]
Gibibytes = Annotated[float, Field(gt=0)]


class Settings(
    BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
):
    """The settings of one server. Each field is a flag of `lorafleet serve`, with its help."""

    model: str = Field(min_length=1, description="The base model: a hub name or a folder.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(
        8000, ge=0, le=65535, description="The port to listen on; 0 picks a free one."
    )
    gateways: int = Field(
        1,
        ge=1,
        le=64,
        description="Gateway processes behind the one port, which take new connections in turn. "
        "Each can use one core.",
    )
    api_key: Key | None = Field(
        None,
        repr=False,
        description="The bearer token for inference and, without an admin key, for everything. "
        "Also `LORAFLEET_API_KEY`, which keeps it out of the process list.",
    )
    admin_key: Key | None = Field(
        None,
        repr=False,
        description="The bearer token that changes adapters. It works on every route. Also "
        "`LORAFLEET_ADMIN_KEY`.",
    )
    keys_file: Path | None = Field(
        None,
        description="A JSON file of more keys, each with a tenant, the name prefixes that it may "
        "use or change, and a limit on concurrent requests.",
    )
    allow_keyless: bool = Field(
        False,
        description="Listen beyond loopback, and answer to any host name, although there is no "
        "key.",
    )
    allowed_origin: Origins = Field(
        [],
        description="A web page that may call the server, such as `https://chat.example.com`; "
        "repeatable. `*` is every page.",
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
    cpu_isa: Literal["auto", "avx512", "avx512bw", "avx2", "portable"] = Field(
        "auto",
        description="The CPU kernels' instruction set. `auto` is the fastest that runs here. "
        "`avx512` needs VNNI.",
    )
    logprobs_mode: Literal[
        "raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"
    ] = Field(
        "raw_logprobs",
        description="What `logprobs` reports. `raw` is the model's own, and `processed` comes "
        "after penalties, temperature, `top_k` and `top_p`.",
    )
    replicas: Count = Field(1, description="Copies of the base. They divide the cores and memory.")
    max_replicas: Count | None = Field(
        None, description="Autoscale between `--replicas` and this many."
    )
    target_ongoing_requests: Count | None = Field(
        None,
        description="With `--max-replicas`: the open requests for each replica that autoscaling "
        "aims at. By default a quarter of `--max-num-seqs`, or without it 16 on the CPU and 64 on "
        "GPUs. It is less if memory allows fewer sequences.",
    )
    downscale_delay: float = Field(
        60,
        ge=0,
        description="With `--max-replicas`: seconds of lower load before a replica is drained and "
        "stopped.",
    )
    step_timeout: float = Field(
        120,
        gt=0,
        description="Seconds after which an engine that is stuck in one step fails its health "
        "check, and is replaced.",
    )
    stream_interval_ms: float | None = Field(
        None,
        ge=0,
        le=1000,
        description="The milliseconds between a stream's batches of tokens. By default 10 on a "
        "GPU, and 40 to 100 on the CPU, where sending takes time from the model.",
    )
    cores: float | None = Field(
        None,
        ge=0.1,
        description="The most cores that the replicas divide. By default this machine's, or with "
        "`--ray-address` all that are free.",
    )
    tensor_parallel_size: Count = Field(
        1, description="Ranks that divide each layer's weights between them, in each replica."
    )
    pipeline_parallel_size: Count = Field(
        1, description="Stages that divide the layers between them. They take turns."
    )
    max_num_seqs: Count | None = Field(
        None,
        description="The most sequences in a step. By default 64 on the CPU, and on a GPU 64 to "
        "512, by its memory. A model's recurrent states may allow fewer.",
    )
    max_num_batched_tokens: Count | None = Field(
        None,
        description="The most tokens in a step; a longer prompt takes several. By default 256 on "
        "the CPU, and on a GPU 1,024 to 8,192, by its memory.",
    )
    max_loras: Count | None = Field(
        None,
        description="Adapters in device slots, for each replica. By default 16 on the CPU, and on "
        "a GPU 16 to 256, by its memory.",
    )
    max_heads: int = Field(
        4,
        ge=0,
        description="How many of those slots may carry a whole `lm_head` or embedding.",
    )
    max_model_len: Count | None = Field(
        None,
        description="The most tokens in a prompt and its answer. By default the model's limit, or "
        "the most that fit beside a fair share of memory for adapters.",
    )
    max_image_tokens: Count | None = Field(
        None,
        description="Larger images are scaled down to about this many tokens. By default, the "
        "bound of the model's processor.",
    )
    media_host: list[str] = Field(
        [],
        description="HOST or HOST:PORT from which requests' media may be fetched; repeatable. "
        "Without it, only `data:` URLs are read.",
    )
    kv_cache_gib: Gibibytes | None = Field(
        None,
        description="Each replica's KV cache. By default 30% of the memory left beside the "
        "weights, up to 4 GiB, and always enough for one request of full length.",
    )
    adapter_cache_gib: Gibibytes | None = Field(
        None,
        description="Each replica's memory for adapters. By default, what the weights and the KV "
        "cache leave, less room for those being loaded and for each rank's copy.",
    )
    gpu_memory_utilization: float = Field(
        0.9,
        gt=0,
        le=1,
        description="The share of a GPU's free memory for weights, KV pages and slots.",
    )
    adapter: list[str] = Field(
        [],
        description="NAME=SOURCE, registered at start; repeatable. It changes nothing if the name "
        "has ever had that content, so a restart never undoes a rollback.",
    )
    adapter_root: list[str] = Field(
        [],
        description="A folder or `s3://` prefix from which HTTP callers may register adapters; "
        "repeatable.",
    )
    auto_register: str | None = Field(
        None,
        min_length=1,
        description="A folder or `s3://` prefix. An unknown name that is an adapter's folder under "
        "it is registered on first use.",
    )
    keep_versions: Count = Field(
        20, description="Versions kept for each name. The active one and its rollback always stay."
    )
    data_dir: Path | None = Field(
        None,
        description="Holds the embedded Redis and the default store. By default, one folder for "
        "each base in the user's data folder.",
    )
    redis_url: str | None = Field(
        None,
        repr=False,
        description="A Redis or Valkey to use in place of the embedded one. Also "
        "`LORAFLEET_REDIS_URL`, which keeps a password out of the process list.",
    )
    store_url: str | None = Field(
        None,
        min_length=1,
        description="Where adapters' files are kept: an `s3://` prefix, or a folder that every "
        "node sees. By default, in the data folder.",
    )
    store_cache_gib: Gibibytes = Field(
        8, description="Each replica's disk space for copies from an `s3://` store."
    )
    ray_address: str | None = Field(
        None,
        min_length=1,
        description="HOST:PORT of a running Ray cluster, or `auto`, to use in place of a private "
        "one. This machine must be one of its nodes.",
    )
    log_format: Literal["text", "json"] = Field(
        "text", description="`json` makes each line of the log one JSON object."
    )

    @property
    def ranks(self) -> int:
        """The number of ranks in each replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def threads(self, cores: float) -> int:
        """The number of threads for a rank that has `cores` cores.

        Pipeline stages run one at a time, so each stage may use the cores of all stages.
        """
        return max(1, int(cores * self.pipeline_parallel_size))

    @property
    def base_name(self) -> str:
        """The `model` value that selects the base."""
        return self.served_model_name or self.model

    @property
    def most_replicas(self) -> int:
        """The most replicas that may run at once."""
        return self.max_replicas or self.replicas

    @property
    def for_replicas(self) -> Self:
        """These settings without their secrets."""
        return self.model_copy(update=dict.fromkeys(SECRETS))

    def same_for_replicas(self, other: "Settings") -> bool:
        """Whether these settings and `other` are equal apart from secrets, as in one deployment."""
        return self.for_replicas.model_dump() == other.for_replicas.model_dump()

    def with_secrets(self, environment: Mapping[str, str]) -> Self:
        """These settings, with each secret that they lack taken from its variable."""
        given = {
            name: value
            for name, value in self
            if name in self.model_fields_set and value is not None
        }
        for name, variable in SECRETS.items():
            if environment.get(variable) and not given.get(name):
                given[name] = environment[variable]
        return self.model_validate(given)

    @property
    def startup_adapters(self) -> list[tuple[str, str]]:
        """The name and the source of each `--adapter`."""
        pairs = (flag.partition("=") for flag in self.adapter)
        return [(name, source) for name, _, source in pairs]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.most_replicas < self.replicas:
            raise ValueError("--max-replicas must be at least --replicas.")
        check_step_flags(self.max_num_seqs, self.max_num_batched_tokens)
        if "" in self.adapter_root:  # As from an unset variable. It would mean the current folder.
            raise ValueError("--adapter-root is empty.")
        for host in self.media_host:
            if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?", host, re.ASCII):
                raise ValueError(f'--media-host takes HOST or HOST:PORT, and got "{host}".')
        for flag in self.adapter:
            name, _, source = flag.partition("=")
            if not source:
                raise ValueError(f'--adapter takes NAME=SOURCE, and got "{flag}".')
            if fault := name_fault(name, self.base_name):
                raise ValueError(f"--adapter: {fault}")
        return self
