"""The gateway as an ASGI application.

A request passes through the middleware in this order: its route is found, the web page that sent it
is checked, then its key, and then it gets a share of the gateway's memory. Only after that is its
body read.
"""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.routing import BaseRoute

from .admin import adapters, operations
from .errors import KNOWN_ERRORS, describe
from .gateway import Gateway
from .middleware.auth import install_auth
from .middleware.memory_limit import install_memory_limit
from .middleware.origins import install_origin_checks
from .openai import routes as openai_routes
from .openai import tokenizer_routes
from .openapi import install_openapi
from .pooling import routes as pooling_routes
from .routes import Access, Route, RouteFinder, Router, error_response

_DOCS = Route("GET", "/docs", "The pages that FastAPI adds by itself", Access.DOCS)


def create_api(gateway: Gateway) -> FastAPI:
    modules = openai_routes, tokenizer_routes, pooling_routes, adapters, operations
    return assemble(gateway, [module.routes(gateway) for module in modules])


def assemble(gateway: Gateway, routers: Sequence[Router]) -> FastAPI:
    """An application with these routes, behind all of the gateway's middleware."""
    api = FastAPI(
        title="lorafleet",
        version=version("lorafleet"),
        redirect_slashes=False,
        swagger_ui_oauth2_redirect_url=None,
    )
    table: list[tuple[BaseRoute, Route]] = [(page, _DOCS) for page in api.routes]
    for router in routers:
        for route, handler in router.routes:
            api.add_api_route(route.path, handler, methods=[route.method], tags=[router.heading])
            table.append((api.routes[-1], route))
    install_openapi(api, table)
    install_error_handlers(api)
    # The middleware that is added last runs first.
    install_memory_limit(api, gateway.media is not None, gateway.holdings.memory)
    install_auth(api, gateway)
    install_origin_checks(api, gateway)
    api.add_middleware(RouteFinder, table)
    return api


def install_error_handlers(api: FastAPI) -> None:
    """Answer whatever a handler raises with its status and an error's body."""

    async def handle(request: Request, error: Exception) -> Response:
        return error_response(request.scope, describe(error))

    # Starlette raises an error again after the handler for `Exception`, so the others are named.
    for kind in (*KNOWN_ERRORS, Exception):
        api.add_exception_handler(kind, handle)
