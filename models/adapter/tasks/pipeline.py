"""Reads the modules that sentence-transformers saves around an adapter, as modules.json lists them.

An embedder is a Transformer, a Pooling, and any of Dense, LayerNorm, Normalize and Dropout. A
CrossEncoder is a Transformer alone. Any other module is refused. A setting that is unknown here is
refused if sentence-transformers fails on it too, and ignored if it ignores it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, RootModel
from torch import Tensor

from ...checkpoint.textfiles import Model, read_json, read_json_value, validate
from ...errors import AdapterError
from ...tasks.head import ACTIVATIONS, Dense, Layer, LayerNorm, Normalize, own_floats
from ...tasks.task import PoolingMode
from ..files import read_weights_file
from ..folder import MODULE_WEIGHT_FILES, MODULES_FILE, is_from_sentence_transformers, module_file
from ..keys import check_values

_MODES: dict[str, PoolingMode] = {
    "lasttoken": "last",
    "mean": "mean",
    "cls": "first",
    "max": "max",
    "weightedmean": "weighted_mean",
    "mean_sqrt_len_tokens": "mean_sqrt_length",
}
_MODE_FLAGS = {
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}
"""The booleans by which older versions choose the modes."""
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")


class _Entry(BaseModel):
    """One module in modules.json."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        """The name of the module's class, or its whole path if it is not sentence-transformers'."""
        is_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_own else self.type


class _Pooling(BaseModel, extra="forbid"):
    embedding_dimension: int
    pooling_mode: str | list[str] = "mean"
    include_prompt: bool = True


class _OnPooled(BaseModel):
    """The settings of a module that takes the pooled embedding, and puts its output there."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _Dense(_OnPooled):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


@dataclass(frozen=True)
class Pipeline:
    """What an embedder's modules do to the final hidden states. The defaults are PEFT's alone."""

    width: int
    pooling: PoolingMode = "last"
    include_prompt: bool = True
    layers: tuple[Layer, ...] = ()
    """The layers after the pooling, without a last `Normalize`."""
    normalizes: bool = False


def read_pipeline(folder: Path, hidden_size: int) -> Pipeline:
    """Read an embedder's modules. Raises AdapterError."""
    if not is_from_sentence_transformers(folder):
        return Pipeline(hidden_size)
    entries = _after_transformer(folder)
    for place, entry in enumerate(entries):
        if entry.kind not in (_AFTER_POOLING if place else ("Pooling",)):
            raise AdapterError(
                f"Module {place + 1} in its {MODULES_FILE} is {entry.type}, which is not served "
                f"there. The Transformer must be followed by a Pooling, and that only by "
                f"{', '.join(_AFTER_POOLING)}."
            )
    if not entries:
        raise AdapterError(f"Its {MODULES_FILE} has no Pooling module, so it gives no embedding.")
    mode, include_prompt = _read_pooling(folder, entries[0], hidden_size)
    layers: list[Layer] = []
    width = hidden_size
    for entry in entries[1:]:
        if entry.kind == "Dense":
            dense = _read_dense(folder, entry, width)
            layers.append(dense)
            width = len(dense.weight)
        elif entry.kind == "LayerNorm":
            shapes = {"norm.weight": (width,), "norm.bias": (width,)}
            tensors = _read_weights(folder, entry, shapes)
            layers.append(LayerNorm(tensors["norm.weight"], tensors["norm.bias"]))
        elif entry.kind == "Normalize":
            if module_file(folder, entry.path, "config.json"):  # Older versions save none.
                _validate(_OnPooled, _read_settings(folder, entry), entry)
            layers.append(Normalize())
    normalizes = layers[-1:] == [Normalize()]
    kept = layers[:-1] if normalizes else layers
    return Pipeline(width, mode, include_prompt, tuple(kept), normalizes)


def require_bare_classifier(folder: Path) -> None:
    """Refuse a classifier whose modules.json has any module after the Transformer."""
    if is_from_sentence_transformers(folder) and (entries := _after_transformer(folder)):
        raise AdapterError(
            f"Its {MODULES_FILE} has the module {entries[0].type}. A classifier or CrossEncoder is "
            "served only as a Transformer with a score layer."
        )


def _after_transformer(folder: Path) -> list[_Entry]:
    """The modules that follow the first, which must be the Transformer that holds the adapter."""
    listed = read_json_value(folder / MODULES_FILE, AdapterError)
    entries = validate(RootModel[list[_Entry]], listed, MODULES_FILE, AdapterError).root
    if not entries or entries[0].kind != "Transformer" or entries[0].path not in ("", "."):
        found = f'{entries[0].type} in "{entries[0].path}"' if entries else "missing"
        raise AdapterError(
            f"The first module in its {MODULES_FILE} is {found}. Only sentence-transformers' own "
            "Transformer is served there, saved in the adapter's folder."
        )
    return entries[1:]


def _read_pooling(folder: Path, entry: _Entry, hidden_size: int) -> tuple[PoolingMode, bool]:
    """The pooling's mode, and whether it includes the prompt's tokens."""
    fields = _read_settings(folder, entry)
    if "word_embedding_dimension" in fields:
        fields.setdefault("embedding_dimension", fields.pop("word_embedding_dimension"))
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if fields.pop(flag, False)]
    if flagged:
        fields.setdefault("pooling_mode", flagged)
    settings = _validate(_Pooling, fields, entry)
    if settings.embedding_dimension != hidden_size:
        raise AdapterError(
            f"It was made for another base: its Pooling takes {settings.embedding_dimension} "
            f"values, and this base's hidden size is {hidden_size}."
        )
    chosen = settings.pooling_mode
    modes = [chosen] if isinstance(chosen, str) else chosen
    if len(modes) != 1 or modes[0] not in _MODES:
        raise AdapterError(
            f"Its pooling_mode is {' with '.join(modes) or 'empty'}, and only one of these is "
            f"served at a time: {', '.join(_MODES)}."
        )
    return _MODES[modes[0]], settings.include_prompt


def _read_dense(folder: Path, entry: _Entry, width: int) -> Dense:
    settings = _validate(_Dense, _read_settings(folder, entry), entry)
    if settings.in_features != width:
        raise AdapterError(
            f"Its module {entry.path} takes {settings.in_features} values, and the one before it "
            f"gives {width}."
        )
    activation = settings.activation_function.rpartition(".")[2]
    if not settings.activation_function.startswith("torch.") or activation not in ACTIVATIONS:
        raise AdapterError(
            f'The activation_function of its module {entry.path} is "'
            f"{settings.activation_function}\", and only torch's {', '.join(ACTIVATIONS)} are "
            "served."
        )
    outputs = settings.out_features
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, width)}
    if settings.bias:
        shapes["linear.bias"] = (outputs,)
    if settings.use_residual and outputs != width:
        shapes["residual.weight"] = (outputs, width)
    tensors = _read_weights(folder, entry, shapes)
    weight, bias = tensors["linear.weight"], tensors.get("linear.bias")
    return Dense(weight, bias, activation, settings.use_residual, tensors.get("residual.weight"))


def _read_settings(folder: Path, entry: _Entry) -> dict[str, Any]:
    path = _require(folder, entry, "config.json")
    with _naming(entry):
        return read_json(path, AdapterError)


def _validate(model: type[Model], fields: dict[str, Any], entry: _Entry) -> Model:
    return validate(model, fields, f"{entry.path}/config.json", AdapterError)


def _read_weights(
    folder: Path, entry: _Entry, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Tensor]:
    """A module's tensors in float32, which must be exactly those of `shapes`."""
    path = _require(folder, entry, *MODULE_WEIGHT_FILES)
    with _naming(entry):
        tensors = read_weights_file(path)
    found = {key: tuple(tensor.shape) for key, tensor in sorted(tensors.items())}
    if found != shapes:
        raise AdapterError(
            f"The weights of its module {entry.path} have the shapes {found}, and its settings "
            f"call for {dict(shapes)}."
        )
    for key, tensor in tensors.items():
        check_values(f"{key} of {entry.path}", tensor)
    return {key: own_floats(tensor) for key, tensor in tensors.items()}


@contextmanager
def _naming(entry: _Entry) -> Iterator[None]:
    """Add the module to an error about one of its files, whose names all modules share."""
    try:
        yield
    except AdapterError as error:
        raise AdapterError(f"In its module {entry.path}, {error}") from error


def _require(folder: Path, entry: _Entry, *names: str) -> Path:
    """The first of these files that the module has."""
    for name in names:
        if path := module_file(folder, entry.path, name):
            return path
    raise AdapterError(
        f'Its {MODULES_FILE} has a {entry.kind} in "{entry.path}", but {names[0]} is missing '
        f"there. A module's folder must lie beside the adapter, with a name such as "
        f"1_{entry.kind}."
    )
