"""A Ray cluster that somebody else runs. It is left as it was found."""

import io
import ipaddress
import logging
import math
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from urllib.parse import urlsplit

from ..errors import StartError
from .local_ray import SERVE_SETTINGS, initializing
from .ray_watch import RayWatch


def configure(address: str) -> None:
    """Call it before Ray is imported. Ray itself would try a wrong address for many minutes."""
    os.environ.update(SERVE_SETTINGS)
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.netloc != address:
            raise ValueError
    except ValueError:
        raise StartError("--ray-address must be the head node's HOST:PORT, or auto.") from None
    try:
        with socket.create_connection((parts.hostname, parts.port), 10) as probe:
            peer = probe.getpeername()[0]
    except (OSError, UnicodeError) as cause:
        reason = getattr(cause, "strerror", None) or cause
        raise StartError(f"Ray cannot be reached at {address}: {reason}.") from cause
    if ipaddress.ip_address(peer).is_loopback:  # Or Ray swaps in the outward address.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


def usable_cores(free: Sequence[float], replicas: int) -> float:
    """The most cores that `replicas` equal parts can take, each within one node's `free` ones."""
    shares = (node / parts for node in free for parts in range(1, replicas + 1) if node)
    fitting = (s for s in shares if sum(math.floor(node / s + 1e-9) for node in free) >= replicas)
    return max(fitting, default=0) * replicas


@contextmanager
def joined_ray(address: str, app: str, replicas: int, watch: RayWatch) -> Iterator[float]:
    """Yield the cores for that many replicas. At the end, the application `app` is removed."""
    import ray
    from ray import serve
    from ray._private.state import available_resources_per_node
    from ray.serve.context import _get_global_client

    def disconnect() -> None:
        if not watch.fault:
            ray.shutdown()

    def remove_app(own_serve: bool) -> None:
        if watch.fault:
            return
        # Ray reports our stopped event loop, and the controller's end, as faults.
        logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
        with suppress(Exception), redirect_stdout(io.StringIO()):  # It may have gone first.
            serve.delete(app)
            if own_serve and not serve.status().applications:
                serve.shutdown()
            ray.shutdown()

    with ExitStack() as stack:
        stack.callback(disconnect)
        _connect(address)
        if _get_global_client(raise_if_no_controller_running=False) is None:
            serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
            ours = True
        elif ours := app in serve.status().applications:
            serve.delete(app)  # A killed gateway on this data folder left it, and it holds cores.
        stack.callback(remove_app, ours)
        stack.enter_context(watch.watching())
        free = [node.get("CPU", 0) for node in available_resources_per_node().values()]
        if (cores := usable_cores(free, replicas)) < 0.01 * replicas:
            raise StartError(f"The Ray cluster at {address} has no free CPU.")
        yield cores


def _connect(address: str) -> None:
    import ray

    try:
        with initializing():
            ray.init(
                address=address,
                logging_level=logging.ERROR,
                log_to_driver=False,
                runtime_env={"env_vars": SERVE_SETTINGS},
            )
    except Exception as cause:
        reason = str(cause).strip().partition("\n")[0]
        raise StartError(f"The Ray cluster at {address} cannot be joined: {reason}") from cause
