"""Ray's environment variables. Ray reads them when it is imported, so these functions run first."""

import ipaddress
import os
import secrets
import socket
from urllib.parse import urlsplit

from ..errors import StartError

SERVE_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # A frozen one would hold its cores for long.
}
"""The environment variables that lorafleet's processes get, on a private or a joined cluster."""

# These keep a private Ray private, so the user's environment cannot override them.
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Linux swaps in the outward address.
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
}
# These cut an idle Ray from about 15% of a core to 5%. The user's environment overrides them.
_TUNING = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def configure_private() -> None:
    """Set the variables for a Ray that stays on loopback, behind a new random token."""
    for name, value in _TUNING.items():
        os.environ.setdefault(name, value)
    os.environ.update(SERVE_VARIABLES | _PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))


def configure_joined(address: str) -> None:
    """Set the variables for joining the cluster at `address`.

    Raises StartError if nothing listens there, since Ray would keep trying for many minutes.
    """
    os.environ.update(SERVE_VARIABLES)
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
