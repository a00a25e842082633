"""The gateway as an ASGI application."""

from importlib.metadata import version

from fastapi import FastAPI

from .admin import adapters, operations
from .errors import install_error_handlers
from .gateway import Gateway
from .middleware.auth import install_access
from .middleware.memory_limit import install_flow
from .middleware.origins import install_origins
from .openai import routes as inference
from .openai import tokenizer_routes as tokens
from .openapi import install_openapi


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
