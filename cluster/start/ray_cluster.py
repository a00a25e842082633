"""Starts a private Ray cluster for `lorafleet serve`, or joins an existing one.

In both cases, ray_environment.py must set Ray's variables before this module is imported.
"""

import io
import logging
import math
import os
import site
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

import ray
from ray import serve

from ...kernels.select import NO_GPU
from ...models.limits import LIMITS
from ...worker.scratch import short_temporary_folder
from .. import ray_compat
from ..errors import StartError
from .preflight import Gpus, local_gpus
from .processes import descendants, kill, reaped_if_killed
from .ray_environment import SERVE_VARIABLES
from .ray_watch import RayWatch

_OBJECT_STORE_BYTES = 80 * 2**20  # Close to the least that Ray accepts. Requests do not use it.


@contextmanager
def private_ray(watch: RayWatch) -> Iterator[float]:
    """Start Ray and Serve on loopback, and yield the number of cores.

    At the end, every process that was started meanwhile is gone. Call it on the main thread.
    """
    earlier, user_home = descendants(), str(Path.home())
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with short_temporary_folder() as private:
        try:
            with _home_without_cloud_probes(private):
                ray_compat.init_private_cluster(
                    private / "ray",  # Ray opens this folder to every user, but not its parent.
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    log_to_driver=False,  # Replicas send their log with their status.
                    runtime_env={"env_vars": {"HOME": user_home}},
                )
            with watch.watching():
                _start_serve()
                with reaped_if_killed(private):  # Ray's agents would linger for a minute.
                    yield min(ray.cluster_resources()["CPU"], len(os.sched_getaffinity(0)))
        finally:
            started = (watch.descendants | descendants()) - earlier
            try:
                if not watch.fault:
                    ray.shutdown()
            finally:
                kill(started)


@contextmanager
def _home_without_cloud_probes(folder: Path) -> Iterator[None]:
    """Make `folder` the HOME of the processes that start during the block.

    Unless HOME has a ray_bootstrap_config.yaml, Ray probes cloud metadata addresses, even with
    usage statistics off. So an empty one is written there.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    original = str(Path.home())
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(folder))
    try:
        yield
    finally:
        os.environ["HOME"] = original


def _start_serve() -> None:
    serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})


@dataclass(frozen=True)
class JoinedCluster:
    """The resources of the cluster that this process has joined."""

    address: str
    cores: float

    def gpus(self) -> Gpus:
        """Count the cluster's GPUs, and run a Ray task on one to learn whether it can be used."""
        number = int(ray.cluster_resources().get("GPU", 0))
        if not number:
            return Gpus(0, fault=NO_GPU)
        try:
            probe = ray.remote(num_gpus=1)(local_gpus).remote(1)
            found: Gpus = ray.get(probe, timeout=LIMITS.process.gpu_probe_seconds)
        except ray.exceptions.GetTimeoutError:
            raise StartError(f"The Ray cluster at {self.address} has no free GPU.") from None
        return found._replace(number=number)

    def largest_node_bytes(self) -> int:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        sizes = [node.get("memory", 0) + node.get("object_store_memory", 0) for node in nodes]
        return int(max(sizes))


@contextmanager
def joined_ray(
    address: str, app_name: str, replicas: int, watch: RayWatch
) -> Iterator[JoinedCluster]:
    """Join the Ray cluster at `address` to run `replicas` replicas, and yield its resources.

    On exit the application is deleted, which leaves the cluster as it was found.
    """

    def disconnect() -> None:
        if not watch.fault:
            ray.shutdown()

    def remove_app(we_started_serve: bool) -> None:
        if watch.fault:
            return
        # Ray reports our stopped event loop, and the controller's end, as faults.
        logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
        with suppress(Exception), redirect_stdout(io.StringIO()):  # Ray may have gone first.
            serve.delete(app_name)
            if we_started_serve and not serve.status().applications:
                serve.shutdown()
            ray.shutdown()

    with ExitStack() as stack:
        stack.callback(disconnect)
        _connect(address)
        if not ray_compat.serve_is_running():
            _start_serve()
            we_started_serve = True
        elif app_name in serve.status().applications:
            serve.delete(app_name)  # A killed gateway on this data folder left it holding cores.
            we_started_serve = True
        else:
            we_started_serve = False
        stack.callback(remove_app, we_started_serve)
        stack.enter_context(watch.watching())
        cores = usable_cores(ray_compat.free_cpus_by_node(), replicas)
        if cores < 0.01 * replicas:
            raise StartError(f"The Ray cluster at {address} has no free CPU.")
        yield JoinedCluster(address, cores)


def usable_cores(free: Sequence[float], replicas: int) -> float:
    """The most cores that `replicas` equal parts can take, if no part may span nodes.

    `free` has the free cores of each node.
    """

    def fits(part: float) -> bool:
        return sum(math.floor(cores / part + 1e-9) for cores in free) >= replicas

    parts = (cores / n for cores in free if cores for n in range(1, replicas + 1))
    return max(filter(fits, parts), default=0) * replicas


def _connect(address: str) -> None:
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        ray_compat.init_driver(
            address=address,
            logging_level=logging.ERROR,
            log_to_driver=False,
            runtime_env={"env_vars": SERVE_VARIABLES},
        )
    except Exception as cause:
        reason = str(cause).strip().partition("\n")[0]
        raise StartError(f"The Ray cluster at {address} cannot be joined: {reason}") from cause
