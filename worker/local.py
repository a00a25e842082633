"""The engine in the caller's own process. `LLM` and `Answer` are public, and stay as they are."""

import gc
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt, validate_call

from ..kernels.select import uses_gpu
from ..kernels.weights import DType
from ..models.checkpoint.hub import check_configs, locate_model
from ..models.checkpoint.load import Quantization
from ..models.errors import RequestError
from .chat.messages import Chat
from .cores import own_cores
from .frontend.background import BackgroundLoop
from .frontend.job import Prompt
from .frontend.local_jobs import Answer, LocalJobs, LocalOptions
from .scheduler.scheduler import StepLimits
from .settings import GPU_STEP, EngineSettings
from .sizes import from_gib

__all__ = ["LLM", "Answer"]

Messages = Sequence[Mapping[str, Any]]
Adapters = str | Sequence[str | None] | None
T = TypeVar("T")


class LLM:
    """A base model and its adapters. Bad input raises ValueError. docs/python.md has the rest."""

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
        max_loras: PositiveInt = 16,
        kv_cache_gib: PositiveFloat | None = None,
        gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.9,
        threads: PositiveInt | None = None,
    ) -> None:
        """`model` is a hub name or a folder, and `adapters` maps names to folders."""
        settings = EngineSettings(
            dtype=dtype,
            quantization=quantization,
            max_model_len=max_model_len,
            max_loras=max_loras,
            max_heads=min(EngineSettings.max_heads, max_loras),
            kv_cache_bytes=from_gib(kv_cache_gib),
            gpu_memory_utilization=gpu_memory_utilization,
            threads=threads or own_cores(),
            step=GPU_STEP if uses_gpu("auto", "auto") else StepLimits(),
        )
        folder = locate_model(str(model), revision, lambda at: settings.check(check_configs(at)))
        resources = ExitStack()
        resources.callback(torch.set_num_threads, torch.get_num_threads())
        self._loop = BackgroundLoop(resources.close)
        self._finalize = weakref.finalize(self, _shut_down, self._loop)

        async def load() -> LocalJobs:  # On the loop's thread, so torch's count of ours stays.
            return LocalJobs(str(model), folder, settings, resources)

        try:
            self._jobs: LocalJobs | None = self._loop.run(load())
            for name, source in (adapters or {}).items():
                self.add_adapter(name, source)
        except BaseException:
            self.close()
            raise

    def add_adapter(self, name: str, folder: str | Path) -> None:
        """Check an adapter as registration does. It replaces any other of that name."""
        for warning in self._run(lambda jobs: jobs.add(name, Path(folder).expanduser())):
            warnings.warn(f'Adapter "{name}": {warning}', stacklevel=2)

    def remove_adapter(self, name: str) -> None:
        self._run(lambda jobs: jobs.remove(name))

    def generate(
        self,
        prompts: str | Sequence[str | Sequence[int]],
        adapter: Adapters = None,
        **options: Any,
    ) -> list[Answer]:
        """Continue texts or lists of token ids. `adapter` is one name for all, or one for each."""
        listed = [prompts] if isinstance(prompts, str) else prompts
        return self._answer([_prompt(each) for each in listed], adapter, options)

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
        prompts = [Chat(_messages(each), chat_template_kwargs or {}) for each in listed]
        return self._answer(prompts, adapter, options)

    def _answer(
        self, prompts: Sequence[Prompt], adapter: Adapters, options: dict[str, Any]
    ) -> list[Answer]:
        names = [adapter] * len(prompts) if isinstance(adapter, str | None) else list(adapter)
        if len(names) != len(prompts):
            raise RequestError(f"There are {len(prompts)} prompts, and {len(names)} adapters.")
        checked = LocalOptions(**options)
        return self._run(lambda jobs: jobs.answer(prompts, names, checked))

    def _run(self, work: Callable[[LocalJobs], Coroutine[Any, Any, T]]) -> T:
        if jobs := self._jobs:
            with suppress(CancelledError):  # Another thread has closed it.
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


def _shut_down(loop: BackgroundLoop) -> None:
    loop.stop()
    # The garbage collector calls this too, perhaps on a thread that the loop's must wait for.
    if threading.current_thread() is threading.main_thread():
        loop.join()


def _prompt(given: Any) -> Prompt:
    try:
        return str(given) if isinstance(given, str) else tuple(map(operator.index, given))
    except TypeError as cause:
        raise RequestError("Each prompt must be a text, or a list of token ids.") from cause


def _messages(given: Any) -> tuple[Mapping[str, Any], ...]:
    messages = tuple(given)
    if not (messages and all(isinstance(each, Mapping) and "role" in each for each in messages)):
        raise RequestError("Each chat must be a list of messages, which are dicts with a role.")
    for message in messages:
        content, calls = message.get("content"), message.get("tool_calls") or []
        parts = content if isinstance(content, list | tuple) and content else [None]
        if not (isinstance(content, str | None) or all(map(_is_text_part, parts))):
            raise RequestError(
                "A message's content must be text, or a list of text parts. Only the server takes "
                "media."
            )
        if not (isinstance(calls, Sequence) and all(isinstance(call, Mapping) for call in calls)):
            raise RequestError("A message's tool_calls must be a list of dicts.")
    return messages


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )
