"""Chooses the files of a folder that make up the adapter.

The module imports no torch, so that the command that uploads a folder starts at once.
"""

import re
from collections.abc import Collection
from pathlib import Path, PurePath, PurePosixPath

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
MODEL_CONFIG_FILE = "config.json"
MODULES_FILE = "modules.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
MODEL_SETTINGS_FILE = "config_sentence_transformers.json"
SENTENCE_FILES = (MODULES_FILE, TRANSFORMER_FILE, MODEL_SETTINGS_FILE)
"""The files that sentence-transformers saves beside an adapter."""
TASK_FILES = (MODEL_CONFIG_FILE, *SENTENCE_FILES)
"""The optional files of a classifier or an embedder."""
MODULE_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
MODULE_FILES = ("config.json", *MODULE_WEIGHT_FILES)
"""The files of one of sentence-transformers' modules, which has a subfolder such as `2_Dense`.

The store has no subfolders, and names them as in `2_Dense.config.json`.
"""
MODULE_KINDS = ("Pooling", "Dense", "LayerNorm", "Normalize")
"""The modules whose files are read."""
MODULE_FOLDER = re.compile(rf"[0-9]{{1,2}}_({'|'.join(MODULE_KINDS)})")
FOREIGN_WEIGHTS = ("vit.safetensors", "non_lora_trainables.bin")
"""Trained weights that some trainers keep beside the adapter. A folder with one is refused."""
# These files are never read. Their names tell what a folder without an adapter holds.
_OLD_MLX_WEIGHTS = "adapters.npz"
_MODEL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def choose_files(listing: Collection[PurePosixPath]) -> list[PurePosixPath]:
    """Choose the adapter's files from a folder's listing, without optimizer states and the like.

    No two chosen files have the same `stored_name`, so they can be copied into one flat folder.
    """
    folder = _choose_folder(listing)
    present = {path.name for path in listing if path.parent == folder}
    for name in FOREIGN_WEIGHTS:
        if name in present:
            raise AdapterError(
                f"{name} holds trained weights outside the adapter, which are not served."
            )
    if (
        re.fullmatch(r"\w*[0-9]_Transformer", folder.name)
        and folder.parent / MODULES_FILE in listing
    ):
        raise AdapterError(
            f"Its Transformer module lies in {folder.name}, and is read only from the folder of "
            f"{MODULES_FILE}, where sentence-transformers saves it if it is the first module."
        )
    has_modules = MODULES_FILE in present
    optional = (*TEXT_FILES, MODEL_CONFIG_FILE, *(SENTENCE_FILES if has_modules else ()))
    texts = [name for name in optional if name in present]
    texts += [name for name in TOOL_TEMPLATE_FILES if folder / name in listing][:1]
    named = [folder / name for name in (CONFIG_FILE, _choose_weights(present), *texts)]
    return named + (_choose_module_files(listing, folder) if has_modules else [])


def stored_name(path: PurePath) -> str:
    """The name of a chosen file in a flat folder."""
    in_module = MODULE_FOLDER.fullmatch(path.parent.name) and path.name in MODULE_FILES
    return f"{path.parent.name}.{path.name}" if in_module else path.name


def is_task_file(name: str) -> bool:
    """Whether a file of this stored name is read only for a classifier or an embedder."""
    return name in TASK_FILES or _is_module_file(name)


def module_file(folder: Path, module: str, name: str) -> Path | None:
    """The file `name` of the module with this subfolder, as saved or as stored, if it exists."""
    if not MODULE_FOLDER.fullmatch(module):
        return None
    paths = (folder / module / name, folder / f"{module}.{name}")
    return next((path for path in paths if path.is_file()), None)


def _is_module_file(stored: str) -> bool:
    module, _, name = stored.partition(".")
    return bool(MODULE_FOLDER.fullmatch(module)) and name in MODULE_FILES


def _choose_module_files(
    listing: Collection[PurePosixPath], folder: PurePosixPath
) -> list[PurePosixPath]:
    """Choose the files of sentence-transformers' modules. A pickle is taken only if it must be."""
    flat = {path.name: path for path in listing if path.parent == folder}
    inner = (path for path in listing if folder in path.parents[1:2])
    nested = {
        f"{path.parent.name}.{path.name}": path for path in inner if "." not in path.parent.name
    }
    found = {name: path for name, path in (flat | nested).items() if _is_module_file(name)}
    safetensors, pickle = MODULE_WEIGHT_FILES
    needless = {name.replace(safetensors, pickle) for name in found if name.endswith(safetensors)}
    return [found[name] for name in sorted(found.keys() - needless)]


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
    names = (CONFIG_FILE, *WEIGHT_FILES, *TEXT_FILES, *TOOL_TEMPLATE_FILES, *TASK_FILES)
    telling = (*FOREIGN_WEIGHTS, _OLD_MLX_WEIGHTS, *_MODEL_WEIGHTS)
    beside = {source / MODULES_FILE}
    for folder in [config.parent for config in configs] or [source]:
        beside.update(folder / name for name in (*names, *telling))
        if is_from_sentence_transformers(folder):
            for entry in folder.glob("[0-9]*_*"):
                beside.update((entry, *(entry / name for name in MODULE_FILES)))
    listing = [PurePosixPath(path.relative_to(source)) for path in beside if path.is_file()]
    return [source / path for path in choose_files(listing)]


def is_from_sentence_transformers(folder: Path) -> bool:
    """Whether the folder has the list of modules that sentence-transformers saves."""
    return (folder / MODULES_FILE).is_file()


def is_from_mlx(folder: Path) -> bool:
    """Whether the folder's weights file is mlx-lm's."""
    return [name for name in WEIGHT_FILES if (folder / name).is_file()] == [MLX_WEIGHTS]


def weights_file(folder: Path) -> Path:
    return folder / _choose_weights([name for name in WEIGHT_FILES if (folder / name).is_file()])
