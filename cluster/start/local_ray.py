"""A private Ray on this machine: on loopback, behind a token, and silent towards the outside.

`configure` must run before Ray is imported, since Ray reads its settings then.
"""

import logging
import os
import secrets
import site
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from ...worker.cores import own_cores
from ...worker.scratch import short_temporary_folder
from .processes import descendants, kill, reaped_if_killed
from .ray_watch import RayWatch

SERVE_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # A frozen one would hold its cores for long.
}
_REQUIRED = SERVE_SETTINGS | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Linux swaps in the outward address.
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
}
# These cut an idle Ray from about 15% of a core to 5%.
_TUNING = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_OBJECT_STORE_BYTES = 80 * 2**20  # Close to the least that Ray accepts. Requests do not use it.
_apart = partial(subprocess.Popen, process_group=0)


def configure() -> None:
    os.environ.update(_TUNING | dict(os.environ) | _REQUIRED, RAY_AUTH_TOKEN=secrets.token_hex(32))


@contextmanager
def local_ray(watch: RayWatch) -> Iterator[float]:
    """Start Ray and Serve, and yield the number of cores. Call it on the main thread."""
    import ray
    from ray import serve

    earlier, user_home = descendants(), str(Path.home())
    with short_temporary_folder() as private:
        try:
            with (
                _home(private),
                initializing(),
                patch("ray._private.node.Node.start_log_monitor"),  # It polls, for no reader.
                # A signal to our process group must not stop Ray before the gateway has drained.
                patch("ray._private.services.ConsolePopen", _apart),
            ):
                ray.init(
                    address="local",
                    _node_ip_address="127.0.0.1",
                    _temp_dir=str(private / "ray"),  # Ray opens this one to every user.
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    log_to_driver=False,  # Replicas send their own log with their status.
                    runtime_env={"env_vars": {"HOME": user_home}},
                )
            with watch.watching():
                serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
                with reaped_if_killed(private):  # Ray's agents would linger for a minute.
                    yield min(ray.cluster_resources()["CPU"], own_cores())
        finally:
            started = (watch.descendants | descendants()) - earlier
            try:
                if not watch.fault:
                    ray.shutdown()
            finally:
                kill(started)


@contextmanager
def initializing() -> Iterator[None]:
    """For the time of `ray.init`."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with (
        # Ray would put a SIGTERM handler of its own in place of ours, and exit with a failure.
        patch("ray._private.utils.set_sigterm_handler"),
        # Its native one prints a stack, and aborts if cleaning up takes more than a few seconds.
        patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        # It would also log and publish our command line, which may hold a password.
        patch("ray._private.utils.get_entrypoint_name", return_value="lorafleet serve"),
    ):
        yield


@contextmanager
def _home(folder: Path) -> Iterator[None]:
    """Without this file in its home, Ray probes cloud metadata addresses, even with stats off."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    original = str(Path.home())
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(folder))
    try:
        yield
    finally:
        os.environ["HOME"] = original
