"""The interfaces that an HTTP protocol, such as OpenAI's, implements in order to run the model.

inference.py runs every such request: keys, limits, admission, moves, hang-ups, metrics and the
log. A protocol adds only a body that makes a `Job`, and a `Translator` that writes deltas and
errors in the protocol's shapes. Its folder then calls `add_inference_route`, as openai/ does.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Generic, Protocol, TypeVar

from ...models.spec import MediaKind
from ...models.tasks.task import TaskName
from ...worker.engine.request import AdapterRef
from ...worker.frontend.delta import Delta
from ...worker.frontend.job import Job
from ..budget import Share
from ..metrics.request_log import RequestRecord
from .bodies import Body
from .errors import Failure
from .shapes import to_json

_TOKEN_BYTES = 256
"""Estimated bytes for each token or log-probability that is held for an unstreamed reply."""


class InferenceBody(Protocol):
    """What inference.py needs of a request's body, in any protocol."""

    @property
    def model(self) -> str:
        """The base's name, an adapter's name, or `name@3`."""

    @property
    def tasks(self) -> Collection[TaskName]:
        """The tasks of the models that can answer the request."""

    @property
    def choices(self) -> int:
        """The number of answers that the request asks for, or of inputs that it has pooled."""

    @property
    def cache_salt(self) -> str:
        """The caller's own salt for the prefix cache, or ""."""

    async def read_media(
        self, kind: MediaKind | None, hosts: Collection[str], memory: Share
    ) -> tuple[bytes, ...]:
        """Decode or download the request's media files. This is called only after admission."""

    def job(
        self, adapter: AdapterRef | None, tenant: str, cache_salt: str, media: tuple[bytes, ...]
    ) -> Job:
        """Build the job that a replica runs. `cache_salt` replaces the body's own salt."""


B = TypeVar("B", bound=InferenceBody)


class Translator(ABC, Generic[B]):
    """Writes the reply to one request in one protocol."""

    body_type: ClassVar[type[Body]]
    reply_shape: ClassVar[type]
    reply_note: ClassVar[str]
    """What the OpenAPI page says of the reply, and of any stream."""

    id: str
    """The reply's id, which the request log repeats."""

    def __init__(self, body: B, record: RequestRecord) -> None:
        """Create the translator for one request's `body`.

        `record` holds the request's token counts, up to and including the delta that is being
        written.
        """
        self.body = body
        self.record = record

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> Mapping[str, object]:
        """The unstreamed reply, from all the deltas of all choices. A thread may call this."""

    def encode(self, deltas: Sequence[Delta]) -> bytes:
        """A small unstreamed reply as JSON."""
        return to_json(self.whole(deltas)).encode()

    def held_bytes(self, deltas: Sequence[Delta]) -> int:
        """Estimate the bytes that deltas take while an unstreamed reply is made from them."""
        return _TOKEN_BYTES * sum(1 + delta.candidates for delta in deltas)

    @staticmethod
    @abstractmethod
    def error_body(failure: Failure) -> Mapping[str, object]:
        """The JSON body of an error that is sent before any stream has started.

        This is static, since an error may come before the request's body is read.
        """


class StreamTranslator(Translator[B]):
    """A translator that can also stream, as it must if its body's job may have `stream`.

    A stream calls `frames` for each delta, and then `closing_frames` or `error_frames`.
    """

    event_shape: ClassVar[type]

    @abstractmethod
    def frames(self, delta: Delta) -> bytes:
        """The server-sent events for one delta, which may be none."""

    @abstractmethod
    def closing_frames(self) -> bytes:
        """The events that end a stream which has succeeded."""

    @abstractmethod
    def error_frames(self, failure: Failure) -> bytes:
        """The events that end a stream which has failed after its first token."""
