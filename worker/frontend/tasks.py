"""The one check that a caller asks a model for the task that it was trained for."""

from collections.abc import Collection, Mapping

from ...models.errors import RequestError
from ...models.tasks.task import TaskName
from ..engine.request import AdapterRef

_PURPOSES: Mapping[TaskName, str] = {
    "generate": "generates text",
    "classify": "is a classifier",
    "token_classify": "is a token classifier",
    "embed": "is an embedder",
}


def require_task(
    adapter: AdapterRef | None, accepted: Collection[TaskName], ways: Mapping[TaskName, str]
) -> None:
    """Raise RequestError unless the adapter's task is one of `accepted`. The base generates.

    `ways` has, for each task, the routes or the methods that the error recommends.
    """
    task = adapter.task if adapter else "generate"
    if task not in accepted:
        model = f'Adapter "{adapter.name}"' if adapter else "The base model"
        raise RequestError(f"{model} {_PURPOSES[task]}. Use {ways[task]}.", "model")
