"""Chooses the files of a folder that make up the adapter.

The module imports no torch, so that the command that uploads a folder starts at once.
"""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from ..errors import AdapterAbsent, AdapterError
from ..limits import LIMITS

CONFIG_FILE = "adapter_config.json"
MLX_WEIGHTS = "adapters.safetensors"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", MLX_WEIGHTS)
"""The names that the weights file may have. The first that a folder has is read."""
STARTS_FILE = "starting_pairs.safetensors"
"""The file that registration adds for PiSSA and OLoRA. It is never taken from a source."""
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
TOOL_TEMPLATE_FILES = ("additional_chat_templates/tool_use.jinja", "tool_use.jinja")
"""The file names of the chat template for tool use.

The first is where transformers saves it. The second is its name in the store, which has no
subfolders.
"""
GENERATION_FILE = "generation_config.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
TEXT_FILES = (
    *VOCABULARY_FILES,
    *SETTINGS_FILES,
    *TEMPLATE_FILES,
    GENERATION_FILE,
    *PROCESSOR_FILES,
)
"""The optional files: the adapter's tokenizer, templates, and generation and processor settings."""
FOREIGN_WEIGHTS = ("vit.safetensors", "non_lora_trainables.bin")
"""Trained weights that some trainers keep beside the adapter. A folder with one is refused."""
# These files are never read. Their names tell what a folder without an adapter holds.
_OLD_MLX_WEIGHTS = "adapters.npz"
_MODEL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def choose_files(listing: Collection[PurePosixPath]) -> list[PurePosixPath]:
    """Choose the adapter's files from a folder's listing, without optimizer states and the like.

    No two chosen files have the same name, so they can be copied into one flat folder.
    """
    folder = _choose_folder(listing)
    present = {path.name for path in listing if path.parent == folder}
    for name in FOREIGN_WEIGHTS:
        if name in present:
            raise AdapterError(
                f"{name} holds trained weights outside the adapter, which are not served."
            )
    texts = [name for name in TEXT_FILES if name in present]
    texts += [name for name in TOOL_TEMPLATE_FILES if folder / name in listing][:1]
    return [folder / name for name in (CONFIG_FILE, _choose_weights(present), *texts)]


def _choose_folder(listing: Collection[PurePosixPath]) -> PurePosixPath:
    """Find the adapter's folder: the top one if it has a config, or else the only one that does."""
    near = [path for path in listing if len(path.parent.parts) <= LIMITS.adapter.folder_depth]
    found = sorted({path.parent for path in near if path.name == CONFIG_FILE})
    if not found:
        raise _lacking(CONFIG_FILE, {path.name for path in near})
    if len(found) > 1 and PurePosixPath() not in found:
        names = list(map(str, found))
        listed = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
        raise AdapterError(f"The folder holds several adapters; name one of them: {listed}.")
    return found[0]


def _choose_weights(present: Collection[str]) -> str:
    for name in WEIGHT_FILES:
        if name in present:
            return name
    raise _lacking(f"weights file: {' or '.join(WEIGHT_FILES)}", present)


def _lacking(wanted: str, present: Collection[str]) -> AdapterError:
    """Build the error for a folder that lacks the `wanted` file, saying what it holds instead."""
    message = f"The folder has no {wanted}."
    if any(name in present for name in WEIGHT_FILES):
        return AdapterAbsent(message)
    if _OLD_MLX_WEIGHTS in present:
        return AdapterError(
            f"Its {_OLD_MLX_WEIGHTS} is in mlx-lm's first format, which is not "
            f"read. Save its arrays as {MLX_WEIGHTS}, beside a config that has lora_parameters."
        )
    if any(name in present for name in _MODEL_WEIGHTS):
        message += (
            " It seems to hold a whole model, as a merge leaves one. Give the adapter as it was "
            "saved before the merge, or serve this model as a base."
        )
    return AdapterAbsent(message)


def adapter_files(source: Path) -> list[Path]:
    """The adapter's files in a folder on this machine, as `choose_files` picks them."""
    if not source.is_dir():
        raise AdapterError(
            f"{source} is not a folder." if source.exists() else f"{source} does not exist."
        )
    configs = [source / CONFIG_FILE]
    if not configs[0].is_file():
        depths = range(1, LIMITS.adapter.folder_depth + 1)
        configs = [path for depth in depths for path in source.glob("*/" * depth + CONFIG_FILE)]
    names = (CONFIG_FILE, *WEIGHT_FILES, *TEXT_FILES, *TOOL_TEMPLATE_FILES, *FOREIGN_WEIGHTS)
    folders = [config.parent for config in configs] or [source]
    beside = (
        folder / name for folder in folders for name in (*names, _OLD_MLX_WEIGHTS, *_MODEL_WEIGHTS)
    )
    listing = [PurePosixPath(path.relative_to(source)) for path in beside if path.is_file()]
    return [source / path for path in choose_files(listing)]


def is_from_mlx(folder: Path) -> bool:
    """Whether the folder's weights file is mlx-lm's."""
    return [name for name in WEIGHT_FILES if (folder / name).is_file()] == [MLX_WEIGHTS]


def weights_file(folder: Path) -> Path:
    return folder / _choose_weights([name for name in WEIGHT_FILES if (folder / name).is_file()])
