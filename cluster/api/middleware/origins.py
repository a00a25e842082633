"""Checks `Origin` and `Host`, to decide which web pages may call the server.

A browser lets any page send requests to loopback, and names that page in `Origin`. A page can also
point its own name at 127.0.0.1 (DNS rebinding), and then only `Host` gives it away. A key stops
both, since the page has none. So these checks guard a server without keys.

`--allow-keyless` takes any `Host`, so a page under a name that we do not know may be our own
/docs or a rebound one. It may call the server, but changes no adapter.
"""

import ipaddress
from urllib.parse import urlsplit

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ...errors import Denied
from ...names import shorten
from ...settings import Settings
from ..errors import describe
from ..gateway import Gateway
from ..routes import Access, error_response, route_of
from .keys import is_loopback


def install_origin_checks(api: FastAPI, gateway: Gateway) -> None:
    """Give allowed pages their CORS headers and, on a server without keys, refuse all others."""
    if origins := gateway.settings.allowed_origin:
        api.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    if not gateway.keys.required:
        api.add_middleware(_KeylessGuard, gateway.settings)


class _KeylessGuard:
    """Middleware that answers a foreign web page's request with a 403."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            try:
                _require_own_host(headers, self._settings)
                _require_allowed_page(headers, self._settings.allowed_origin)
                if route_of(scope).access is Access.CHANGE:
                    _require_known_page(headers, self._settings)
            except Denied as error:
                return await error_response(scope, describe(error))(scope, receive, send)
        await self._app(scope, receive, send)


def _require_own_host(headers: Headers, settings: Settings) -> None:
    """Refuse a `Host` that does not name this machine, as after DNS rebinding."""
    for host in headers.getlist("host"):
        if not (settings.allow_keyless or _is_this_machine(host, settings.host)):
            raise Denied(
                f'This server has no key, so it does not answer to the name "{shorten(host)}". '
                "Call it as 127.0.0.1 or localhost, or start it with LORAFLEET_API_KEY or "
                "--allow-keyless."
            )


def _is_this_machine(host: str, listening_on: str) -> bool:
    """Whether a `Host` names loopback. Its port may be any, since a tunnel can change it."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name in ("localhost", listening_on.lower()) or name.endswith(".localhost"):
            return True
        return is_loopback(name) or ipaddress.ip_address(name).is_unspecified
    except ValueError:
        return False


def _require_known_page(headers: Headers, settings: Settings) -> None:
    """Refuse a page that may have come by DNS rebinding, unless `--allowed-origin` lists it.

    An unlisted page that has passed `_require_allowed_page` has the server's own origin, so `Host`
    is that page's host name. Only this machine's names and IP addresses are safe.
    """
    origin, host = headers.get("origin"), headers.get("host", "")
    if origin is None or {"*", origin.lower()}.intersection(settings.allowed_origin):
        return
    if not (_is_this_machine(host, settings.host) or _is_numeric(host)):
        raise Denied(
            f'This server has no key, so the web page at "{shorten(origin)}" cannot change '
            "adapters. Start it with --allowed-origin for that page's origin."
        )


def _is_numeric(host: str) -> bool:
    """Whether a `Host` is an IP address, which DNS rebinding cannot redirect."""
    try:
        ipaddress.ip_address(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
    return True


def _require_allowed_page(headers: Headers, allowed: list[str]) -> None:
    """Refuse a page that is neither the server's own nor listed with `--allowed-origin`."""
    if "*" in allowed:
        return
    host = headers.get("host", "").lower()
    own_origins = f"http://{host.removesuffix(':80')}", f"https://{host.removesuffix(':443')}"
    for origin in headers.getlist("origin"):
        if origin.lower() not in (*own_origins, *allowed):
            raise Denied(
                f'This server has no key, so it refuses the web page at "{shorten(origin)}". '
                "Start it with --allowed-origin for that page's origin."
            )
    # An image or a script is fetched with no Origin. A link that the user follows is harmless.
    foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if foreign and "origin" not in headers and headers.get("sec-fetch-mode") != "navigate":
        raise Denied(
            "This server has no key, so another site cannot embed its replies. Call it with "
            "fetch(), and start it with --allowed-origin for that page's origin."
        )
