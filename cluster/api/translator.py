"""The interfaces that an HTTP protocol, such as OpenAI's, implements in order to generate.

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
        """Decode or download the request's media files. This is called only after admission."""

    def job(
        self, adapter: AdapterRef | None, tenant: str, cache_salt: str, media: tuple[bytes, ...]
    ) -> Job:
        """Build the job that a replica runs. `cache_salt` replaces the body's own salt."""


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
        """Create the translator for one request's `body`.

        `record` holds the request's token counts, up to and including the delta that is being
        written.
        """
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
        """The JSON body of an error that is sent before any stream has started.

        This is static, since an error may come before the request's body is read.
        """
