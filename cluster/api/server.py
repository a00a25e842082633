"""The gateway as an ASGI application."""

from importlib.metadata import version

from fastapi import FastAPI

from . import adapters, inference, operations, tokens
from .access import install_access
from .errors import install_error_handlers
from .flow import install_flow
from .gateway import Gateway
from .openapi import install_openapi
from .origins import install_origins


def create_api(gateway: Gateway) -> FastAPI:
    api = FastAPI(title="lorafleet", version=version("lorafleet"), redirect_slashes=False)
    for module in (inference, tokens, adapters, operations):
        api.include_router(module.routes(gateway))
    install_openapi(api, gateway.settings.base_name)
    install_error_handlers(api)
    install_flow(api, media=gateway.media is not None)
    install_access(api, gateway)
    install_origins(api, gateway)  # The last is outermost.
    return api
