"""Reads a classifier: its `score` layer, and what a config.json beside it says of the classes.

transformers has one class for sequences and one for tokens, which all families share. Both put a
linear layer called `score` on the final norm's output. PEFT saves that layer whole, and nothing of
the model's config.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel
from torch import Size, Tensor

from ...checkpoint.textfiles import read_json, validate
from ...errors import AdapterError
from ...tasks.head import Dense, own_floats
from ...tasks.task import Activation
from ..folder import MODEL_CONFIG_FILE
from ..keys import ADAPTER_NAME, check_values, without_wrappers

MISSING_SCORE = (
    "It is a classifier, but its score.weight is missing, so the layer that gives its answers "
    "would be random. Train it on a model from AutoModelForSequenceClassification or "
    'AutoModelForTokenClassification, with modules_to_save=["score"].'
)

_SCORE_KEY = re.compile(r"(module\.)?(base_model\.)?(model\.)?score\.(?P<rest>.+)")
_TRAINED = re.compile(rf"(modules_to_save{ADAPTER_NAME}\.)?(?P<name>weight|bias)")
_ACTIVATIONS: Mapping[str, Activation] = {
    "Identity": "none",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}


class ModelConfig(BaseModel):
    """The fields of a config.json beside an adapter that bear on its task."""

    id2label: dict[int, str | int] | None = None
    problem_type: (
        Literal["regression", "single_label_classification", "multi_label_classification"] | None
    ) = None
    pad_token_id: int | None = None
    is_causal: bool | None = None
    use_bidirectional_attention: bool | str | None = None
    # A CrossEncoder's activation, as sentence-transformers 4 and 3 keep it.
    sentence_transformers: dict[str, Any] | None = None
    sbert_ce_default_activation_function: str | None = None

    def labels(self, classes: int) -> tuple[str, ...]:
        """The name of each class, or else transformers' placeholders.

        Saved placeholders count as no names, since a copy of the base's config may have two.
        """
        if not self.id2label or all(name == f"LABEL_{n}" for n, name in self.id2label.items()):
            return tuple(f"LABEL_{index}" for index in range(classes))
        if self.id2label.keys() != set(range(classes)):
            raise AdapterError(
                f"Its score layer has {classes} outputs, so id2label in its {MODEL_CONFIG_FILE} "
                f"must name the classes 0 to {classes - 1}. It names {len(self.id2label)}, from "
                f"{min(self.id2label)} to {max(self.id2label)}."
            )
        return tuple(str(self.id2label[index]) for index in range(classes))

    def activation(self, classes: int) -> Activation:
        """The function from logits to probabilities, as vLLM chooses it."""
        if self.problem_type == "regression":
            return "none"
        if self.problem_type == "multi_label_classification":
            return "sigmoid"
        saved = (self.sentence_transformers or {}).get("activation_fn")
        saved = saved or self.sbert_ce_default_activation_function
        if saved and not self.problem_type:
            return named_activation(str(saved), MODEL_CONFIG_FILE)
        return "sigmoid" if classes == 1 else "softmax"


def read_model_config(folder: Path) -> ModelConfig:
    """Read the config.json beside an adapter, if there is one."""
    path = folder / MODEL_CONFIG_FILE
    fields = read_json(path, AdapterError) if path.is_file() else {}
    text = fields.get("text_config")
    if isinstance(text, dict):  # A multimodal model keeps its labels outside, and the rest inside.
        inside = ("pad_token_id", "is_causal", "use_bidirectional_attention")
        fields |= {name: text[name] for name in inside if name in text}
    config = validate(ModelConfig, fields, MODEL_CONFIG_FILE, AdapterError)
    if config.is_causal is False or config.use_bidirectional_attention in (True, "all"):
        field = "is_causal" if config.is_causal is False else "use_bidirectional_attention"
        raise AdapterError(
            f"By {field} in its {MODEL_CONFIG_FILE}, it was trained with bidirectional attention, "
            "and only causal attention is served."
        )
    return config


def named_activation(path: str, file: str) -> Activation:
    """The activation that sentence-transformers saved as the path of a class in torch."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in _ACTIVATIONS:
        raise AdapterError(
            f'The activation function in its {file} is "{path}", and only torch\'s '
            f"{', '.join(_ACTIVATIONS)} are served."
        )
    return _ACTIVATIONS[name]


def is_score_key(key: str) -> bool:
    return bool(_SCORE_KEY.fullmatch(without_wrappers(key)))


def count_classes(shapes: Mapping[str, Size]) -> int:
    """The outputs of the `score` layer, from an adapter's shapes by key. Raises AdapterError."""
    for key, shape in shapes.items():
        if _trained_part(key) == "weight" and shape:
            return shape[0]
    raise AdapterError(MISSING_SCORE)


def _trained_part(key: str) -> str | None:
    """The part of the trained `score` layer that a key names, if any: "weight" or "bias"."""
    match = _SCORE_KEY.fullmatch(without_wrappers(key))
    if not match or match["rest"].startswith("original_module."):
        return None
    trained = _TRAINED.fullmatch(match["rest"])
    if not trained:
        raise AdapterError(
            f"{key} adapts the score layer, whose own weight is drawn at random whenever the "
            'model is loaded. Train the layer whole, with modules_to_save=["score"].'
        )
    return trained["name"]


def read_score(tensors: Mapping[str, Tensor], hidden_size: int) -> Dense:
    """Read the `score` layer from among an adapter's tensors. Raises AdapterError."""
    found: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        if part := _trained_part(key):
            check_values(key, tensor)
            if not found.setdefault(part, tensor).equal(tensor):
                raise AdapterError(f"{key} and another key name the same weight, and they differ.")
    weight, bias = found.get("weight"), found.get("bias")
    if weight is None:
        raise AdapterError(MISSING_SCORE)
    if weight.shape[1:] != (hidden_size,):
        raise AdapterError(
            f"It was made for another base: its score.weight has the shape {list(weight.shape)}, "
            f"and this base's hidden size is {hidden_size}."
        )
    if bias is not None and bias.shape != (len(weight),):
        raise AdapterError(
            f"Its score.bias has the shape {list(bias.shape)}, and its score.weight has "
            f"{len(weight)} outputs."
        )
    return Dense(own_floats(weight), None if bias is None else own_floats(bias))
