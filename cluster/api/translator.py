"""What an HTTP protocol must supply so that its requests can generate.

generation.py runs every such request: keys, limits, admission, moves, hang-ups, metrics and the
log. A protocol adds only a body that makes a `Job`, and a `Translator` that writes deltas and
errors in the protocol's shapes. Its folder then calls `add_generation_route`, as openai/ does.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Generic, Protocol, TypeVar

from ...models.spec import MediaKind
from ...worker.engine.request import AdapterRef
from ...worker.frontend.delta import Delta
from ...worker.frontend.job import Job
from ..budget import Share
from ..metrics.request_log import RequestRecord
from .bodies import Body
from .errors import Failure


class GenerationBody(Protocol):
    """What generation.py needs of a request's body, in any protocol."""

    @property
    def model(self) -> str:
        """The base's name, an adapter's name, or `name@3`."""

    @property
    def choices(self) -> int:
        """The number of answers that the request asks for."""

    @property
    def cache_salt(self) -> str:
        """The caller's own salt for the prefix cache, or ""."""

    async def read_media(
        self, kind: MediaKind | None, hosts: Collection[str], memory: Share
    ) -> tuple[bytes, ...]:
        """The files that the request holds or links to. This is called only once it is admitted."""

    def job(
        self, adapter: AdapterRef | None, tenant: str, cache_salt: str, media: tuple[bytes, ...]
    ) -> Job:
        """The job for a replica. `cache_salt` takes the place of the caller's own."""


B = TypeVar("B", bound=GenerationBody)


class Translator(ABC, Generic[B]):
    """Writes the reply to one request in one protocol.

    A stream calls `frames` for each delta, and then `closing_frames` or `error_frames`. An
    unstreamed reply calls only `whole`, perhaps on another thread.
    """

    body_type: ClassVar[type[Body]]
    reply_shape: ClassVar[type]
    event_shape: ClassVar[type]
    reply_note: ClassVar[str]
    """What the OpenAPI page says of the reply and of its stream."""

    id: str
    """The reply's id, which the request log repeats."""

    def __init__(self, body: B, record: RequestRecord) -> None:
        """`record` has the counts of tokens, up to the delta that is being written."""
        self.body = body
        self.record = record

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> Mapping[str, object]:
        """The unstreamed reply, from all the deltas of all choices."""

    @abstractmethod
    def frames(self, delta: Delta) -> bytes:
        """The server-sent events for one delta, which may be none."""

    @abstractmethod
    def closing_frames(self) -> bytes:
        """The events that end a stream which has succeeded."""

    @abstractmethod
    def error_frames(self, failure: Failure) -> bytes:
        """The events that end a stream which has failed after its first token."""

    @staticmethod
    @abstractmethod
    def error_body(failure: Failure) -> Mapping[str, object]:
        """The body of any other error, even of one that comes before the request's body is read."""
