"""`LLM`: blocking calls on top of an `AsyncEngine`, which runs on a background event loop.

`LLM` takes the same options as the server, and preprocesses prompts with the same code.
"""

import gc
import inspect
import logging
import os
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt, validate_call

from ...kernels.select import uses_gpu
from ...kernels.weights import DType
from ...models.checkpoint.hub import check_configs, locate_model
from ...models.checkpoint.load import Quantization
from ...models.errors import AdapterError, ModelError, RequestError
from ...models.tasks.task import TaskName
from ..engine.memory_plan import describe_context
from ..engine.request import GenerationError
from ..frontend.delta import Delta
from ..frontend.job import Prompt
from ..settings import EngineSettings
from .arguments import LocalOptions, PoolingOptions, as_chat, as_list, as_prompt, as_texts
from .background import BackgroundLoop
from .jobs import LocalJobs
from .results import Answer, Classification, Embedding, TokenClassification

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Inputs = str | Messages | Sequence[str | Sequence[int] | Messages]
"""What to classify or embed: one text or chat, or a list of texts, chats and lists of token ids."""
Adapters = str | Sequence[str | None] | None
"""The adapters that answer a batch: one name for all prompts, or one name for each prompt.

None stands for the base model.
"""
T = TypeVar("T")


class LLM:
    """A base model and its adapters, which answer batches of prompts.

    Every call blocks, and may come from any thread. Bad input raises ValueError, and a failure of
    the engine raises RuntimeError.
    """

    @validate_call
    def __init__(
        self,
        model: str | Path,
        adapters: Mapping[str, str | Path] | None = None,
        *,
        revision: str | None = None,
        dtype: DType = "auto",
        quantization: Quantization = "none",
        max_model_len: PositiveInt | None = None,
        max_num_seqs: PositiveInt | None = None,
        max_num_batched_tokens: PositiveInt | None = None,
        max_loras: PositiveInt | None = None,
        kv_cache_gib: PositiveFloat | None = None,
        adapter_cache_gib: PositiveFloat | None = None,
        gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.9,
        threads: PositiveInt | None = None,
    ) -> None:
        """Load `model`, a hub name or a folder. `adapters` maps names to folders."""
        with _naming_arguments():
            settings = EngineSettings.build(
                gpu=uses_gpu("auto", "auto"),
                dtype=dtype,
                quantization=quantization,
                max_model_len=max_model_len,
                max_num_seqs=max_num_seqs,
                max_num_batched_tokens=max_num_batched_tokens,
                max_loras=max_loras,
                kv_cache_gib=kv_cache_gib,
                adapter_cache_gib=adapter_cache_gib,
                gpu_memory_utilization=gpu_memory_utilization,
                threads=threads or len(os.sched_getaffinity(0)),
            )
        resources = ExitStack()
        resources.callback(torch.set_num_threads, torch.get_num_threads())
        self._loop = BackgroundLoop(resources.close)
        self._finalize = weakref.finalize(self, _shut_down, self._loop)
        self._jobs: LocalJobs | None = None

        def check(folder: Path) -> None:
            settings.check(check_configs(folder))

        # Loading sets torch's thread count, so it runs on the loop's thread and not the caller's.
        async def load(folder: Path) -> LocalJobs:
            return LocalJobs(str(model), folder, settings, resources)

        try:
            with _naming_arguments():
                self._jobs = self._loop.run(load(locate_model(str(model), revision, check)))
            memory = self._jobs.engine.memory
            if not max_model_len and memory.max_model_len < memory.model_limit:
                context = _flags_as_arguments(describe_context(memory, settings))
                logger.warning("%s takes %s.", model, context)
            for name, source in (adapters or {}).items():
                self.add_adapter(name, source)
        except BaseException:
            self.close()
            raise

    def add_adapter(self, name: str, folder: str | Path) -> None:
        """Check an adapter as a server would, and add it, replacing any adapter of that name."""
        for warning in self._run(lambda jobs: jobs.add(name, Path(folder).expanduser())):
            warnings.warn(f'Adapter "{name}": {warning}', stacklevel=2)

    def remove_adapter(self, name: str) -> None:
        """Forget an adapter, and free its memory."""
        self._run(lambda jobs: jobs.remove(name))

    def generate(
        self,
        prompts: str | Sequence[str | Sequence[int]],
        adapter: Adapters = None,
        **options: Any,
    ) -> list[Answer]:
        """Continue texts or lists of token ids. `adapter` is one name for all, or one for each."""
        return self._answer(list(map(as_prompt, as_list(prompts))), adapter, options)

    def chat(
        self,
        chats: Messages | Sequence[Messages],
        adapter: Adapters = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[Answer]:
        """Answer one list of messages or several, each through its adapter's chat template."""
        listed: list[Any] = list(chats)
        if listed and isinstance(listed[0], Mapping):
            listed = [listed]
        prompts = [as_chat(messages, chat_template_kwargs or {}) for messages in listed]
        return self._answer(prompts, adapter, options)

    def classify(self, inputs: Inputs, adapter: Adapters, **options: Any) -> list[Classification]:
        """Classify each input as a whole, with a classifier or a reward model."""
        return list(map(Classification.of, self._pool(inputs, adapter, "classify", options)))

    def classify_tokens(
        self, inputs: Inputs, adapter: Adapters, **options: Any
    ) -> list[TokenClassification]:
        """Classify every token of each input."""
        deltas = self._pool(inputs, adapter, "token_classify", options)
        return list(map(TokenClassification.of, deltas))

    def embed(self, inputs: Inputs, adapter: Adapters, **options: Any) -> list[Embedding]:
        """Embed each input, as sentence-transformers' `encode` would with that adapter."""
        return list(map(Embedding.of, self._pool(inputs, adapter, "embed", options)))

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        adapter: str,
        **options: Any,
    ) -> list[float]:
        """Score each document for one query, or for its own, with a reranker or an embedder."""
        if not isinstance(adapter, str | None):
            raise RequestError("score takes the name of one adapter.")
        checked = PoolingOptions(**options)
        if checked.chat_template_kwargs:
            raise RequestError("chat_template_kwargs are for chats, and score takes only texts.")
        given = as_texts(queries), as_texts(documents), adapter, checked
        return self._run(lambda jobs: jobs.score(*given))

    def _pool(
        self, inputs: Inputs, adapter: Adapters, task: TaskName, options: dict[str, Any]
    ) -> list[Delta]:
        checked = PoolingOptions(**options)
        prompts = checked.inputs(inputs)
        names = _name_for_each(prompts, adapter)
        return self._run(lambda jobs: jobs.pool(prompts, names, task, checked))

    def _answer(
        self, prompts: Sequence[Prompt], adapter: Adapters, options: dict[str, Any]
    ) -> list[Answer]:
        names = _name_for_each(prompts, adapter)
        checked = LocalOptions(**options)
        return self._run(lambda jobs: jobs.answer(prompts, names, checked))

    def _run(self, work: Callable[[LocalJobs], Coroutine[Any, Any, T]]) -> T:
        """Do `work` on the event loop, and wait for it."""
        jobs = self._jobs
        if jobs:
            # The work is cancelled if another thread closes this LLM.
            with _naming_arguments(), suppress(CancelledError):
                return self._loop.run(work(jobs))
        raise RuntimeError("This LLM is closed.")

    def close(self) -> None:
        """Stop all work, and free the memory, the threads and the child processes."""
        self._jobs = None
        self._finalize()
        self._loop.join()
        gc.collect()  # The engine's parts refer to each other, and to the tokenizers.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _name_for_each(prompts: Sequence[Prompt], adapter: Adapters) -> list[str | None]:
    names = [adapter] * len(prompts) if isinstance(adapter, str | None) else list(adapter)
    if len(names) != len(prompts):
        raise RequestError(f"There are {len(prompts)} prompts, and {len(names)} adapters.")
    return names


def _shut_down(loop: BackgroundLoop) -> None:
    loop.stop()
    # The garbage collector calls this too, perhaps on a thread that the loop's thread must wait
    # for. So only the main thread waits here.
    if threading.current_thread() is threading.main_thread():
        loop.join()


@contextmanager
def _naming_arguments() -> Iterator[None]:
    """Rewrite errors from the `with` block to name `LLM`'s arguments, not the server's flags."""
    try:
        yield
    except (ModelError, AdapterError, GenerationError) as error:
        error.args = (_flags_as_arguments(str(error)),)
        raise


def _flags_as_arguments(message: str) -> str:
    """The message with `kv_cache_gib` for `--kv-cache-gib`, and so on for each setting."""
    for name in inspect.signature(LLM).parameters:
        flag = "--" + name.replace("_", "-")
        message = re.sub(rf"(?<!\S){flag}(?![\w-])", name, message)
    return message
