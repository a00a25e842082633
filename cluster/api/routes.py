"""How a route is declared: its path, who may call it, and what the OpenAPI page says of it.

Adding a route takes one `Route` above its handler:

    @router.add(Route("GET", "/version", "The release of lorafleet", Access.USE))
    async def show_version(request: Request) -> Release: ...

No other file lists paths. The middleware learns a request's `Route` from `route_of`, and the page
is made from all of them. A new group of routes is a `Router`, which server.py names once.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, TypeVar

from fastapi import Response
from pydantic import BaseModel
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import Failure, error_body
from .shapes import to_json

Handler = Callable[..., Awaitable[object]]
H = TypeVar("H", bound=Handler)

LOOKUP_FAULTS = (400, 404, 503)
"""The error statuses of a route that looks up a name."""
INFERENCE_FAULTS = (*LOOKUP_FAULTS, 408, 413, 500)
"""The error statuses of a route that also reads a body, and asks a replica."""

_SCOPE_KEY = "lorafleet.route"


class Access(Enum):
    """Who may call a route, once the server has keys. middleware/auth.py enforces it."""

    OPEN = auto()
    """Anybody may call the route, without a key, as an orchestrator's probes need."""
    USE = auto()
    """Any key is accepted. The handler must still check that the caller may use the named model."""
    DOCS = auto()
    """Any key is accepted, also as a Basic auth password, which is what a browser can send."""
    CHANGE = auto()
    """Keys that may change adapters are accepted, and so are all tenants' keys.

    The handler checks a tenant's right to the adapter's name.
    """
    CLUSTER = auto()
    """Any key is accepted, unless there are tenants.

    With tenants, only the admin key is, since the reply names all adapters.
    """
    SCRAPE = auto()
    """The same keys as for `CLUSTER` are accepted. Without tenants, so is a request with no key."""


@dataclass(frozen=True)
class Route:
    """All that the server knows about one route, apart from its handler."""

    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
    path: str
    summary: str
    access: Access
    faults: tuple[int, ...] = ()
    """The route's error statuses, beside the 401 and 429 of every route that takes a key."""
    body: type[BaseModel] | None = None
    """The type of the route's JSON body. The handler reads the body itself, through bodies.py."""
    example: Mapping[str, Any] | None = None
    """An example body for the OpenAPI page."""
    uploads: tuple[str, ...] = ()
    """The media types of the files that the route takes in place of a JSON body."""
    reply: type | None = None
    """The type of the route's reply, for a handler whose annotation says only `Response`."""
    event: type | None = None
    """The shape of a streamed reply's events."""
    successes: Mapping[int, str] = field(default_factory=lambda: {200: "The reply."})
    """The OpenAPI description of each success status."""
    error_body: Callable[[Failure], Mapping[str, object]] = error_body
    """The function that builds an error's body in the route's protocol."""
    logged: bool = False
    """Whether each request gets a line in the request log, even if it is refused for its key."""
    budgeted: bool = True
    """Whether requests count against the gateway's memory budget, and get a 429 when it is full."""


class Router:
    """A group of routes, with its heading on the OpenAPI page."""

    def __init__(self, heading: str) -> None:
        self.heading = heading
        self.routes: list[tuple[Route, Handler]] = []

    def add(self, route: Route) -> Callable[[H], H]:
        """A decorator that makes a FastAPI handler answer this route."""

        def register(handler: H) -> H:
            self.routes.append((route, handler))
            return handler

        return register


_UNKNOWN = Route("GET", "", "A path that no route has", Access.USE)


class RouteFinder:
    """Middleware that finds each request's `Route`, for the middleware inside it.

    FastAPI picks the handler only after all middleware has run. This asks the same Starlette routes
    in the same order, so the two cannot disagree.
    """

    def __init__(self, app: ASGIApp, table: Sequence[tuple[BaseRoute, Route]]) -> None:
        self._app = app
        self._table = table

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SCOPE_KEY] = self._find(scope)
        await self._app(scope, receive, send)

    def _find(self, scope: Scope) -> Route:
        """The `Route` that matches a request, or `_UNKNOWN` if none has its path.

        A request with the wrong method gets the first route that has its path.
        """
        same_path = None
        for matcher, route in self._table:
            match, _ = matcher.matches(scope)
            if match is Match.FULL:
                return route
            if match is Match.PARTIAL and same_path is None:
                same_path = route
        return same_path or _UNKNOWN


def route_of(scope: Scope) -> Route:
    """The route that a request is for. An unknown path needs a key, like any other."""
    route: Route = scope.get(_SCOPE_KEY, _UNKNOWN)
    return route


def error_response(scope: Scope, failure: Failure) -> Response:
    """The reply to a request that has failed, in the protocol of its route."""
    headers = {"retry-after": "1"} if failure.status in (429, 503) else None
    body = to_json(route_of(scope).error_body(failure))
    return Response(body, failure.status, headers, "application/json")
