"""The block that ends a start."""

import json
import shlex

from ...kernels.batch import PAGE_SIZE
from ...worker.engine.memory_plan import describe_context
from ...worker.sizes import size
from ..base_model import engine_settings
from ..replicas.messages import Profile


def summary(url: str, profile: Profile, adapters: int | None, gpus: bool, keyed: bool) -> str:
    settings, memory = profile.settings, profile.memory
    most = f", up to {settings.most_replicas}" if settings.most_replicas > settings.replicas else ""
    ranks = f", each with {settings.ranks} ranks" if settings.ranks > 1 else ""
    body = json.dumps({"model": settings.base_name, "prompt": "Once upon a time"})
    key = '-H "authorization: Bearer $LORAFLEET_API_KEY" ' if keyed else ""
    return "\n  ".join(
        [
            f"Ready at {url}",
            f"Model:    {model_line(profile)}",
            f"Adapters: {'unknown, since Redis is away' if adapters is None else adapters}",
            f"Kernels:  {profile.kernels}",
            f"Replicas: {settings.replicas}{most}{ranks}",
            f"Memory of each {'GPU' if gpus else 'replica'}:",
            f"  Weights:  {size(memory.weight_bytes)}",
            f"  KV cache: {size(memory.pages * memory.page_bytes)}, for "
            f"{memory.pages * PAGE_SIZE} tokens",
            f"  Adapters: {size(memory.capacity.bytes)}, with {memory.capacity.slots} slots",
            f"curl {shlex.quote(f'{url}/v1/completions')} -H 'content-type: application/json' "
            f"{key}-d {shlex.quote(body)}",
        ]
    )


def model_line(profile: Profile) -> str:
    context = describe_context(profile.memory, engine_settings(profile.settings))
    return f"{profile.settings.base_name}, {context}"
