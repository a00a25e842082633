"""Reads how sentence-transformers turns a text into an embedder's or a CrossEncoder's tokens.

The settings lie in three files. config_sentence_transformers.json has the prompts, and
sentence_bert_config.json the Transformer module's settings. In newer versions, the maximum length
is the tokenizer's `model_max_length`, in place of the module's `max_seq_length`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from ...checkpoint.textfiles import read_json, validate
from ...errors import AdapterError
from ...tasks.task import Similarity, TaskName, TextRules
from ..folder import MODEL_SETTINGS_FILE, TRANSFORMER_FILE

_OUTPUTS = {
    "embed": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "classify": ("sequence-classification", "logits", "scores"),
}
"""For each task: its `transformer_task`, its `method_output_name` and its `module_output_name`."""
_PADDING = frozenset({"padding", "padding_side", "pad_to_multiple_of", "return_tensors"})
"""The tokenizer's arguments that shape a batch, and change no answer."""
_LOADING = frozenset(
    {"attn_implementation", "device_map", "dtype", "torch_dtype", "trust_remote_code", "use_cache"}
)
"""The arguments of `from_pretrained` that choose how a model runs, and not what it computes."""
_NOT_FOR_TEMPLATES = frozenset(
    {"chat_template", "continue_final_message", "return_dict", "tokenize", "tokenizer_kwargs"}
)
"""The arguments of `apply_chat_template` that are not passed on to it."""


class ModelSettings(BaseModel):
    """The fields of config_sentence_transformers.json that change an answer."""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Any = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None

    @property
    def similarity(self) -> Similarity:
        """The similarity function. sentence-transformers takes the cosine for an unknown name."""
        names: tuple[Similarity, ...] = get_args(Similarity)
        return next((name for name in names if name == self.similarity_fn_name), "cosine")


class _Modality(BaseModel):
    method: Any
    method_output_name: Any
    format: Literal["flat", "structured"] | None = None


class _Transformer(BaseModel, extra="forbid"):
    """The fields of sentence_bert_config.json. sentence-transformers fails on any other, too."""

    transformer_task: str = "feature-extraction"
    modality_config: dict[str, _Modality] | None = None
    module_output_name: str | None = None
    max_seq_length: PositiveInt | None = None
    query_length: PositiveInt | None = None
    document_length: PositiveInt | None = None
    do_lower_case: bool | None = False
    processing_kwargs: dict[str, dict[str, Any] | None] | None = None
    model_kwargs: dict[str, Any] = Field(
        {}, validation_alias=AliasChoices("model_args", "model_kwargs")
    )
    config_kwargs: dict[str, Any] = Field(
        {}, validation_alias=AliasChoices("config_args", "config_kwargs")
    )
    processor_kwargs: dict[str, Any] = Field(
        {}, validation_alias=AliasChoices("tokenizer_args", "processor_kwargs")
    )
    query_expansion: Any = None
    tokenizer_name_or_path: Any = None
    unpad_inputs: Any = None
    backend: Any = None


class _Cutting(BaseModel):
    """The tokenizer's settings and arguments that say how a long text is cut."""

    model_max_length: float | None = Field(None, ge=1)  # No limit is written as 1e30.
    truncation_side: Literal["left", "right"] = "right"
    max_length: PositiveInt | None = None
    truncation: Literal[True, "longest_first", False, "do_not_truncate"] = True


def read_model_settings(folder: Path) -> ModelSettings:
    """Read config_sentence_transformers.json, if there is one."""
    fields = _read_if_present(folder / MODEL_SETTINGS_FILE)
    return validate(ModelSettings, fields, MODEL_SETTINGS_FILE, AdapterError)


def read_text_rules(
    folder: Path, task: TaskName, model: ModelSettings, tokenizer: Mapping[str, Any], context: int
) -> TextRules:
    """Read the rules of a folder that has a modules.json. Raises AdapterError.

    `tokenizer` has the tokenizer's settings, and `context` is the base's longest input.
    """
    fields = _read_if_present(folder / TRANSFORMER_FILE)
    module = validate(_Transformer, fields, TRANSFORMER_FILE, AdapterError)
    _refuse_unserved(module, task)
    message = (module.modality_config or {}).get("message")
    if message and message.format is None:
        raise _unserved("a message modality without a format")
    arguments, template_options = _processing(module, is_chat=message is not None)
    restores_suffix = bool(template_options.pop("restore_suffix", True))

    chosen = {name: tokenizer.get(name) for name in ("model_max_length", "truncation_side")}
    chosen["model_max_length"] = module.max_seq_length or chosen["model_max_length"]
    chosen = {
        k: v for k, v in (chosen | module.processor_kwargs | arguments).items() if v is not None
    }
    cutting = validate(_Cutting, chosen, f"{TRANSFORMER_FILE} or the tokenizer", AdapterError)
    max_length = cutting.max_length or int(min(cutting.model_max_length or context, context))
    cuts = cutting.truncation in (True, "longest_first")
    # The tokenizer's own argument outweighs the lengths of queries and documents.
    by_role = cuts and cutting.max_length is None
    return TextRules(
        prompts=_prompts(model, task),
        default_prompt_name=model.default_prompt_name,
        max_length=max_length if cuts else None,
        query_length=module.query_length if by_role else None,
        document_length=module.document_length if by_role else None,
        truncation_side=cutting.truncation_side,
        lower_case=bool(module.do_lower_case),
        message_format=message.format if message else None,
        template_options=template_options,
        restores_suffix=restores_suffix,
    )


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path, AdapterError) if path.is_file() else {}


def _prompts(model: ModelSettings, task: TaskName) -> dict[str, str]:
    """The prompts by name. An embedder always has `query` and `document`, which may be empty."""
    prompts = {"query": "", "document": ""} if task == "embed" else {}
    prompts |= {name: text or "" for name, text in model.prompts.items()}
    if model.default_prompt_name not in (None, *prompts):
        raise AdapterError(
            f'The default_prompt_name in its {MODEL_SETTINGS_FILE} is "'
            f'{model.default_prompt_name}", which is none of its prompts.'
        )
    return prompts


def _refuse_unserved(module: _Transformer, task: TaskName) -> None:
    """Refuse a Transformer that is loaded or run otherwise than as the base with its adapter."""
    transformer_task, method_output, module_output = _OUTPUTS[task]
    if module.transformer_task != transformer_task:
        raise _unserved(f'the transformer_task "{module.transformer_task}"')
    if module.modality_config is not None:
        used = module.modality_config.get("message") or module.modality_config.get("text")
        if used is None:
            raise _unserved("a modality_config without text")
        gives_output = used.method_output_name in (method_output, [method_output])
        if used.method != "forward" or not gives_output:
            raise _unserved(
                f"a modality_config that takes {used.method_output_name} of {used.method}"
            )
        if module.module_output_name != module_output:
            raise _unserved(f'the module_output_name "{module.module_output_name}"')
    for name in ("query_expansion", "tokenizer_name_or_path"):
        if getattr(module, name):
            raise _unserved(name)
    if unknown := (module.model_kwargs | module.config_kwargs).keys() - _LOADING:
        raise _unserved(f"{min(unknown)} among the model's arguments")
    known = {"model_max_length", "truncation_side", *_PADDING, *_LOADING}
    if unknown := module.processor_kwargs.keys() - known:
        raise _unserved(f"{min(unknown)} among the tokenizer's arguments")


def _processing(module: _Transformer, is_chat: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Divide `processing_kwargs` into the tokenizer's arguments and the chat template's."""
    groups = {name: group or {} for name, group in (module.processing_kwargs or {}).items()}
    for name in ("image", "audio", "video"):
        if groups.get(name):
            raise _unserved(f"processing_kwargs for {name}")
    common, text = groups.get("common", {}), groups.get("text", {})
    template = groups.get("chat_template", {}) if is_chat else {}
    sizing = {"max_length", "truncation", *_PADDING}
    if unknown := ((common | text).keys() - sizing) | (template.keys() & _NOT_FOR_TEMPLATES):
        raise _unserved(f"{min(unknown)} in processing_kwargs")
    # Which group wins differs between a chat and a plain text.
    arguments = common | {"truncation": True} | text | template if is_chat else text | common
    return (
        {name: value for name, value in arguments.items() if name in sizing},
        {name: value for name, value in template.items() if name not in sizing},
    )


def _unserved(what: str) -> AdapterError:
    return AdapterError(
        f"Its {TRANSFORMER_FILE} has {what}, which changes its output and is not served."
    )
