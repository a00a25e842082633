"""The gateway as an ASGI application."""

from importlib.metadata import version

from fastapi import FastAPI

from ..gateway import Gateway
from . import adapters, inference, operations
from .access import install_access
from .errors import install_error_handlers


def create_api(gateway: Gateway) -> FastAPI:
    api = FastAPI(title="lorafleet", version=version("lorafleet"), redirect_slashes=False)
    for module in (inference, adapters, operations):
        api.include_router(module.routes(gateway))
    install_error_handlers(api)
    install_access(api, gateway)
    return api
