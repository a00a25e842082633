"""The checks at registration, which refuse an adapter whose meaning would have to be guessed.

A replica reads a stored version with `read_adapter` alone. So a check that is added here keeps out
new adapters, and never takes a version that is already stored out of service.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ....kernels.weights import AdapterWeights
from ...checkpoint.base import BaseCheckpoint
from ...checkpoint.textfiles import read_text
from ...errors import AdapterError
from ..config import AdapterConfig, read_fields
from ..files import read_tensors
from ..folder import CONFIG_FILE, MLX_WEIGHTS, TEMPLATE_FILES, TOOL_TEMPLATE_FILES, weights_file
from ..loader import Adapter, build_adapter
from ..methods.method import Method
from ..methods.table import read_config
from ..starts.start import Start
from .targets import refuse_disagreement
from .tasks import refuse_other_task
from .zeros import refuse_zeroed

_SPELLINGS = {"lora_alpha": r"alpha|scal(e|ing)", "use_rslora": r"rs.?lora|rank.?stabili"}
"""PEFT's fields that set the LoRA scale, each with a regex for other trainers' names for it."""


def read_new_adapter(folder: Path, base: BaseCheckpoint) -> Adapter:
    """Read an adapter as `read_adapter` does, but refuse one that is ambiguous or damaged.

    Its starting pairs, if it needs any, are zeros: a refusal must not wait for the real ones.
    """
    config, fields = read_config(folder), read_fields(folder)
    tensors = read_tensors(folder)
    weights = weights_file(folder)
    if weights.name != MLX_WEIGHTS:
        if any(key.endswith((".lora_a", ".lora_b")) for key in tensors):
            raise AdapterError(f"{weights.name} is in mlx-lm's format; name it {MLX_WEIGHTS}.")
        _refuse_guessed_scale(fields, config)
    if weights.suffix == ".safetensors":
        refuse_zeroed(weights, tensors, base.spec.norm_offset)
    _refuse_zeroed_templates(folder)
    _refuse_rows_over_a_copy(tensors, config)
    adapter = build_adapter(folder, config, tensors, base)
    config.refuse_on_base(adapter, base)
    refuse_other_task(folder, adapter, base)
    for packing in adapter.packings.values():
        if packing.doubt:
            raise AdapterError(packing.doubt)
    refuse_disagreement(fields, adapter, base)
    _refuse_requantized(adapter.starts, base)
    return adapter


def refuse_wholes_beyond_float16(weights: AdapterWeights) -> None:
    """Refuse a whole table or matrix with values that would be infinite in float16.

    LoRA pairs need no such check, since they are rescaled when they are packed.
    """
    most = torch.finfo(torch.float16).max
    names = ("embedding", "per-layer embedding", "lm_head")
    tables = zip(names, weights.table_changes, strict=True)
    wholes = [(name, change.whole.values) for name, change in tables if change.whole]
    wholes += [("whole matrix", u.whole) for u in weights.all_updates if u.whole is not None]
    for name, values in wholes:
        peak = max(abs(bound.item()) for bound in values.aminmax())
        if peak > most:
            raise AdapterError(
                f"Its {name} holds values up to {peak:.3g}, and this server's float16 ends at "
                f"{most:.0f}; serve it with --dtype bfloat16."
            )


def _refuse_guessed_scale(fields: dict[str, Any], config: Method) -> None:
    """Refuse a config that does not give the LoRA scale in PEFT's own fields."""
    if not _SPELLINGS.keys() <= config.FROM_LORA:
        return
    for field, spelling in _SPELLINGS.items():
        if field in fields:
            continue
        for name in _foreign_names(fields, config):
            if re.search(spelling, name, re.IGNORECASE):
                raise AdapterError(
                    f'Its {CONFIG_FILE} has "{name}", which PEFT does not read, and no {field}, so '
                    f"its scale would be a guess. Set {field} as it was in training. Pairs are "
                    "scaled by lora_alpha / r, or with use_rslora by lora_alpha / sqrt(r)."
                )
    # PEFT gives lora_alpha a default, but loads no config that lacks peft_type.
    if "lora_alpha" not in fields and "peft_type" not in fields:
        raise AdapterError(
            f"Its {CONFIG_FILE} has no lora_alpha, so its scale would be a guess. "
            "Set lora_alpha as it was in training."
        )
    written = fields.get("use_rslora")
    if bool(written) != config.use_rslora:
        raise AdapterError(
            f'Its use_rslora is the text "{written}", which PEFT takes as true, so its scale would '
            "be a guess. Write true or false, without quotes."
        )


def _foreign_names(fields: dict[str, Any], config: Method) -> Iterator[str]:
    """Yield the names of the config's fields that PEFT does not know, and of their direct children.

    Fields that are set to false are left out.
    """
    for name, value in fields.items():
        if name in config.read_names() or name in config.IGNORED or value is False:
            continue
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in value if value[inner] is not False)


def _refuse_zeroed_templates(folder: Path) -> None:
    """Refuse a chat template that ends in zero bytes, as an interrupted copy leaves it.

    Unlike a JSON file, such a template would still parse.
    """
    for name in (*TEMPLATE_FILES, *TOOL_TEMPLATE_FILES):
        if (folder / name).is_file() and read_text(folder / name, AdapterError).endswith("\0"):
            raise AdapterError(
                f"{name} is incomplete: it ends in zeros, as an interrupted copy leaves a file. "
                "Copy or download it again."
            )


def _refuse_rows_over_a_copy(keys: Iterable[str], config: AdapterConfig) -> None:
    """Refuse trainable tokens on an embedding or head that is also in modules_to_save.

    PEFT then nests the trained rows in its copy of the table, and can neither run nor load that.
    """
    for key in keys:
        table, nested, _ = key.partition(".token_adapter.base_layer.")
        if nested and config.saves_copy_of(table):
            raise AdapterError(
                "It has trainable_token_indices and a table in modules_to_save, on a base "
                "whose embedding and head are tied, and PEFT itself cannot run that. TRL's "
                "chat_template_path sets both when it adds tokens. Add the tokens and the "
                "template before training instead, without chat_template_path, and train with "
                'modules_to_save=["embed_tokens", "lm_head"] or trainable_token_indices alone.'
            )


def _refuse_requantized(starts: Iterable[Start], base: BaseCheckpoint) -> None:
    """Refuse OLoRA on weights of bitsandbytes, where PEFT quantizes what remains of them again.

    No pair can mimic that. On other formats PEFT fails, or starts from the decoded weights too.
    """
    for start in starts:
        if start.init == "olora" and base.is_bitsandbytes(start.module):
            raise AdapterError(
                'Its init_lora_weights is "olora", and bitsandbytes quantized this checkpoint, so '
                f"PEFT would quantize what remains of {start.module.name} again. Serve the "
                "unquantized checkpoint, with --quantization if memory is short. Or convert the "
                "adapter with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)."
            )
