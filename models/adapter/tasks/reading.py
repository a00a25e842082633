"""Tells an adapter's task from its folder, and reads the task's description and its head.

`task_type` names the task, unless it is null or sentence-transformers, which ignores it, saved the
folder. The keys then tell: a `score` layer is a classifier's, and names that lack `model.` are
those of a model without any head, which is an embedder.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Size, Tensor

from ...errors import AdapterError
from ...sites import HEADLESS_PREFIXES
from ...spec import DecoderSpec
from ...tasks.head import TaskHead
from ...tasks.task import Task, TaskName, TextRules
from ..config import declared_task, read_fields
from ..files import read_shapes
from ..folder import (
    CONFIG_FILE,
    MODEL_SETTINGS_FILE,
    is_from_sentence_transformers,
    is_task_file,
)
from ..keys import without_wrappers
from ..methods.table import method_of
from .pipeline import read_pipeline, require_bare_classifier
from .score import count_classes, is_score_key, named_activation, read_model_config, read_score
from .text_rules import read_model_settings, read_text_rules

_KEY_PREFIX = re.compile(r"^(module\.)?(base_model\.model\.)?(language_model\.)?")
_MODEL_TYPES = {"embed": "SentenceTransformer", "classify": "CrossEncoder"}
"""The class of sentence-transformers that saves each task."""


def is_headless(keys: Iterable[str]) -> bool:
    """Whether the keys name the decoder's modules as a model without a head has them."""
    names = (_KEY_PREFIX.sub("", without_wrappers(key)) for key in keys)
    return any(name.startswith(HEADLESS_PREFIXES) for name in names)


def task_name(
    folder: Path, spec: DecoderSpec | None, keys: Collection[str] | None = None
) -> TaskName:
    """The task of the adapter in `folder`. Without `keys`, they are read if they are needed.

    Without the base's `spec`, an adapter that could be an embedder is taken for one.
    """
    fields = read_fields(folder)
    declared, has_modules = declared_task(fields), is_from_sentence_transformers(folder)
    if declared and not has_modules:
        return declared
    keys = read_shapes(folder) if keys is None else keys
    score_keys = list(filter(is_score_key, keys))
    if score_keys and declared != "token_classify":
        saved_from = str(fields.get("auto_mapping"))
        has_bias = any(key.endswith(".bias") for key in score_keys)
        by_token = "ForTokenClass" in saved_from or (has_bias and "ForSequence" not in saved_from)
        return "token_classify" if by_token and not has_modules else "classify"
    # A family with renames lets a generating adapter be trained on the decoder alone.
    may_generate = spec and spec.renames and not has_modules
    if declared in (None, "generate") and is_headless(keys) and not may_generate:
        return "embed"
    return declared or "generate"


def may_read_model_config(folder: Path) -> bool:
    """Whether the adapter in `folder` could be one that reads a config.json beside it."""
    try:
        return is_from_sentence_transformers(folder) or task_name(folder, None) != "generate"
    except AdapterError:  # Registration's checks name the fault.
        return False


def remove_unread_files(folder: Path, spec: DecoderSpec) -> None:
    """Remove the other tasks' files from a flat copy of an adapter that generates.

    A source is copied without knowledge of the base, so some come along. They must not reach the
    digest.
    """
    unread = [path for path in folder.iterdir() if is_task_file(path.name)]
    with suppress(AdapterError):  # Registration's checks name the fault.
        if unread and task_name(folder, spec) == "generate":
            for path in unread:
                path.unlink()


def read_task_head(
    folder: Path, task: TaskName, tensors: Mapping[str, Tensor], spec: DecoderSpec
) -> TaskHead | None:
    """Read the layers between the pooled hidden states and the results, if there are any."""
    if task == "generate":
        return None
    if task == "embed":
        layers = read_pipeline(folder, spec.hidden_size).layers
        return TaskHead(layers) if layers else None
    return TaskHead((read_score(tensors, spec.hidden_size),))


def read_task(
    folder: Path, base_spec: Callable[[], DecoderSpec], tokenizer: Mapping[str, Any]
) -> Task:
    """Read the description of an adapter's task. Raises AdapterError.

    `tokenizer` has the settings of the adapter's tokenizer. A folder that says it generates is not
    read further, and needs nothing of the base.
    """
    if not (folder / CONFIG_FILE).is_file():
        return Task()
    fields = read_fields(folder)
    task = _task_without_method(folder, fields, base_spec, tokenizer)
    method = method_of(fields)
    return method.complete_task(task, fields) if method else task


def _task_without_method(
    folder: Path,
    fields: Mapping[str, Any],
    base_spec: Callable[[], DecoderSpec],
    tokenizer: Mapping[str, Any],
) -> Task:
    """The part of the description that does not depend on the adapter's method."""
    has_modules = is_from_sentence_transformers(folder)
    if declared_task(fields) == "generate" and not has_modules:
        return Task()
    spec, shapes = base_spec(), read_shapes(folder)
    name = task_name(folder, spec, shapes)
    if name == "generate":
        return Task()
    task = _embedder(folder, spec) if name == "embed" else _classifier(folder, name, shapes, spec)
    if has_modules:
        return _with_saved_settings(task, folder, tokenizer, spec)
    cuts_left = tokenizer.get("truncation_side") == "left"
    return replace(task, text=TextRules(truncation_side="left" if cuts_left else "right"))


def _classifier(
    folder: Path, name: TaskName, shapes: Mapping[str, Size], spec: DecoderSpec
) -> Task:
    require_bare_classifier(folder)
    config, classes = read_model_config(folder), count_classes(shapes)
    task = Task(name, classes, labels=config.labels(classes), activation=config.activation(classes))
    if name == "token_classify":
        return replace(task, pooling="each")
    saved = config.pad_token_id
    return replace(task, pad_token_id=spec.pad_token_id if saved is None else saved)


def _embedder(folder: Path, spec: DecoderSpec) -> Task:
    read_model_config(folder)  # It may call for bidirectional attention.
    pipeline = read_pipeline(folder, spec.hidden_size)
    return Task(
        "embed",
        pipeline.width,
        pipeline.pooling,
        include_prompt=pipeline.include_prompt,
        normalizes=pipeline.normalizes,
    )


def _with_saved_settings(
    task: Task, folder: Path, tokenizer: Mapping[str, Any], spec: DecoderSpec
) -> Task:
    """The task with the settings of the model and its Transformer in sentence-transformers."""
    model = read_model_settings(folder)
    if model.model_type != _MODEL_TYPES.get(task.name):
        raise AdapterError(
            f'The model_type in its {MODEL_SETTINGS_FILE} is "{model.model_type}". Only a '
            "SentenceTransformer with a Pooling, and a CrossEncoder with a score layer, are served."
        )
    task = replace(task, text=read_text_rules(folder, task.name, model, tokenizer, spec.max_length))
    if task.name == "embed":
        return replace(task, truncate_dim=model.truncate_dim, similarity=model.similarity)
    if model.activation_fn:
        return replace(task, activation=named_activation(model.activation_fn, MODEL_SETTINGS_FILE))
    return replace(task, activation="sigmoid" if task.width == 1 else "none")
