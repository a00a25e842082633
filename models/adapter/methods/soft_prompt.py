"""Prompt tuning and P-tuning, which put the embeddings of *virtual tokens* before every prompt.

P-tuning makes those with an encoder, but saves the encoder's output, so both are read alike. The
embeddings become rows of the adapter's embedding table (`tables.py`).
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor

from ...checkpoint.base import BaseCheckpoint, changed_rows
from ...errors import AdapterError
from ...tasks.task import Task
from ..keys import Saved, check_values, group_by_module
from .method import IGNORED_BY_ALL, Forms, Method

_EMBEDDINGS = "prompt_embeddings"
_ENCODER = "prompt_encoder."  # PEFT runs it only in training.
# Under these methods PEFT has one wrapper less around the model, so keys lack one `model.`.
_PREFIX = re.compile(r"^(module\.)?base_model\.")


class SoftPrompt(Method):
    """The fields and the tensors that prompt tuning and P-tuning share."""

    IGNORED: ClassVar[Mapping[str, str]] = IGNORED_BY_ALL | {
        "token_dim": "is the width of the saved embeddings",
        "num_attention_heads": "acts only in prefix tuning",
        "num_layers": "acts only in prefix tuning",
    }

    num_virtual_tokens: Annotated[int, Field(gt=0)]
    num_transformer_submodules: int = 1

    @classmethod
    def complete_task(cls, task: Task, fields: Mapping[str, Any]) -> Task:
        if task.name == "embed" and task.pooling == "first":
            raise AdapterError(
                "It has virtual tokens and cls pooling, so every text would get the same "
                "embedding, that of a virtual token. Train it with another pooling."
            )
        count = cls.from_fields(fields).num_virtual_tokens
        # PEFT gives a classifier embeddings in place of ids, in which it finds no padding.
        return replace(task, virtual_tokens=count, pad_token_id=None)

    def refuse_unserved(self, folder: Path) -> None:
        if "task_type" not in self.model_fields_set:
            raise AdapterError(
                "It has virtual tokens and no task_type, without which PEFT never uses them. Set "
                "the task_type that it was trained with."
            )
        if self.num_transformer_submodules != 1:
            raise AdapterError(
                f"Its num_transformer_submodules is {self.num_transformer_submodules}, as for a "
                "model with an encoder and a decoder. Only 1 is served."
            )

    def forms(self, tensors: Mapping[str, Tensor], base: BaseCheckpoint) -> Forms:
        if base.spec.layer_inputs:
            raise AdapterError(
                f"Its peft_type is {self.peft_type}, which PEFT cannot run on this base: the "
                "base's per-layer inputs need a token id, and virtual tokens have none."
            )
        others = (key for key in tensors if key != _EMBEDDINGS and not key.startswith(_ENCODER))
        keys = {_PREFIX.sub("base_model.model.", key): key for key in others}
        copies = {usual: tensors[key] for usual, key in keys.items()}
        modules = group_by_module(copies, self.SUFFIXES) if copies else []
        for saved in modules:
            saved.keys = {field: keys[usual] for field, usual in saved.keys.items()}
            self._refuse_changed_embedding(saved, copies, base)
        return Forms(modules, virtual_embeddings=self._embeddings(tensors, base))

    def _embeddings(self, tensors: Mapping[str, Tensor], base: BaseCheckpoint) -> Tensor:
        embeddings, needed = tensors.get(_EMBEDDINGS), base.spec.hidden_size
        if embeddings is None:
            raise AdapterError(
                f"Its weights file has no {_EMBEDDINGS}. Save it with PEFT's save_pretrained."
            )
        check_values(_EMBEDDINGS, embeddings)
        if embeddings.shape != (self.num_virtual_tokens, needed):
            raise AdapterError(
                f"Its {_EMBEDDINGS} has the shape {list(embeddings.shape)}, but num_virtual_tokens "
                f"is {self.num_virtual_tokens} and this base's hidden size is {needed}."
            )
        return embeddings

    def _refuse_changed_embedding(
        self, saved: Saved, tensors: Mapping[str, Tensor], base: BaseCheckpoint
    ) -> None:
        """Refuse a copy of the embedding in modules_to_save, unless it equals its original.

        PEFT looks up a prompt in the original, and generated tokens in the copy.
        """
        embedding, copy = base.site_map.embedding, saved.tensors.get("weight")
        is_embedding = base.site_map.canonical(saved.name) == embedding.name
        if copy is None or not (is_embedding and self.saves_copy_of(saved.name)):
            return
        resized = tensors.get(f"base_model.model.{saved.name}.original_module.weight")
        original = base.stored(embedding) if resized is None else resized
        if copy.shape != original.shape or changed_rows(copy, original).any():
            raise AdapterError(
                f"Its modules_to_save hold a changed {saved.name}. Beside virtual tokens, PEFT "
                "uses that neither in training nor for a prompt, but only for generated tokens. "
                "Remove it from modules_to_save and from the weights file."
            )


class PromptTuning(SoftPrompt):
    """The config of an adapter that prompt tuning has trained."""

    IGNORED: ClassVar[Mapping[str, str]] = {
        **SoftPrompt.IGNORED,
        **dict.fromkeys(
            (
                *("prompt_tuning_init", "prompt_tuning_init_text"),
                *("tokenizer_name_or_path", "tokenizer_kwargs"),
            ),
            "chooses the embeddings from which training starts",
        ),
    }


class PTuning(SoftPrompt):
    """The config of an adapter that P-tuning has trained."""

    IGNORED: ClassVar[Mapping[str, str]] = {
        **SoftPrompt.IGNORED,
        **dict.fromkeys(
            (
                *("encoder_reparameterization_type", "encoder_hidden_size"),
                *("encoder_num_layers", "encoder_dropout"),
            ),
            "describes the encoder, which acts only in training",
        ),
    }
