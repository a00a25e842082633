"""The refusals and warnings at registration that depend on an adapter's task."""

import re
from collections.abc import Iterator
from pathlib import Path

from ...checkpoint.base import BaseCheckpoint
from ...checkpoint.textfiles import read_text
from ...errors import AdapterError
from ...tasks.head import Dense
from ...text.tokenizer import Tokenizer
from ..folder import (
    MODEL_CONFIG_FILE,
    MODULES_FILE,
    TRANSFORMER_FILE,
    is_from_sentence_transformers,
)
from ..loader import Adapter
from ..tasks.reading import is_headless
from ..tasks.score import MISSING_SCORE, read_model_config


def refuse_other_task(folder: Path, adapter: Adapter, base: BaseCheckpoint) -> None:
    """Refuse an adapter that would generate, but was trained as a classifier or an embedder."""
    if adapter.task != "generate":
        return
    settings = folder / TRANSFORMER_FILE
    origin = str(adapter.config.auto_mapping)
    if is_from_sentence_transformers(folder) and settings.is_file():
        origin += read_text(settings, AdapterError)
    if re.search("For(Sequence|Token)Classification|sequence-classification", origin):
        raise AdapterError(MISSING_SCORE)
    for saved in adapter.modules:
        if is_headless([saved.name]) and not base.spec.renames:
            raise AdapterError(
                f"{saved.any_key} matches no module of a model that generates, whose names begin "
                'with "model.". If the adapter is an embedder, set its task_type to '
                "FEATURE_EXTRACTION."
            )


def task_warnings(
    folder: Path, adapter: Adapter, base: BaseCheckpoint, tokenizer: Tokenizer
) -> Iterator[str]:
    """Yield warnings where the folder leaves the task open, or PEFT would read it otherwise."""
    if adapter.task == "generate":
        is_unnamed = "task_type" not in adapter.config.model_fields_set
        if is_from_sentence_transformers(folder):
            yield (
                "It has neither a score layer nor an embedder's keys, so it is served to generate. "
                f"The modules in its {MODULES_FILE}, such as a reranker's LogitScore, are not run, "
                "so it cannot rerank. A completion's logprobs give the odds of its answers."
            )
        elif is_unnamed and is_headless(saved.name for saved in adapter.modules):
            yield (
                "It has no task_type, and was trained on a model without a head. It is served to "
                "generate; if it is an embedder, set its task_type to FEATURE_EXTRACTION."
            )
    elif adapter.task == "embed":
        if not is_from_sentence_transformers(folder):
            yield (
                f"It has no {MODULES_FILE} to say how it pools, so an embedding is the last "
                "token's hidden state, and is not normalized. For another pooling, save it with "
                "sentence-transformers."
            )
    elif adapter.task == "classify":
        if not tokenizer.task.virtual_tokens:
            yield from _padding_warnings(folder, base, tokenizer)
        [score] = adapter.task_head.layers if adapter.task_head else ()
        if isinstance(score, Dense) and score.bias is not None:
            yield (
                "Its score.bias is applied, although transformers' sequence classifiers have none, "
                "and PEFT would drop it."
            )


def _padding_warnings(folder: Path, base: BaseCheckpoint, tokenizer: Tokenizer) -> Iterator[str]:
    """Yield a warning if training may have passed over another token than PEFT does on loading.

    Trainers such as TRL's set the model's pad_token_id to the tokenizer's, and PEFT saves only the
    tokenizer. The difference matters most where the pad token also ends a text.
    """
    served, in_base = tokenizer.task.pad_token_id, base.spec.pad_token_id
    if read_model_config(folder).pad_token_id is not None:
        if served != in_base:
            yield (
                f"The pad_token_id in its {MODEL_CONFIG_FILE} is {served}, and the "
                f"base's is {_spelled(in_base)}. Its own is used, as in training. PEFT uses the "
                "base's unless it is given that config, and then scores a text that ends in one "
                "of these tokens at another position."
            )
        return
    text = tokenizer.special_tokens.get("pad_token")
    own = tokenizer.vocabulary.core.token_to_id(text) if text else None
    if own not in (None, in_base) and (folder / "tokenizer_config.json").is_file():
        yield (
            f'Its tokenizer pads with "{text}" ({own}), and the base\'s pad_token_id is '
            f"{_spelled(in_base)}. The base's is used, as PEFT does on loading, so a text that "
            f'ends in "{text}" is scored at that token. TRL\'s RewardTrainer scores the token '
            f'before. To do the same, put a {MODEL_CONFIG_FILE} with {{"pad_token_id": {own}}} '
            "beside the adapter."
        )


def _spelled(token: int | None) -> str:
    return "unset" if token is None else str(token)
