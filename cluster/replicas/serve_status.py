"""Reads from Serve's status why a replica does not start, since Serve itself retries silently."""

import asyncio
import logging
import re
import time
from typing import Any

from ray.exceptions import RayError
from ray.serve.schema import DeploymentDetails

from .. import ray_compat
from ..errors import StartError

logger = logging.getLogger(__name__)

_PLACING_SECONDS = 60
"""How long a replica may wait for a node before that is reported."""

_PROGRESS_SECONDS = 20
_FAILURES = ("A replica failed to start", "The deployment failed to start")
_OUR_ERROR = re.compile(r"^.*\blorafleet[\w.]+: ")


async def start_fault(handle: Any) -> str | None:
    """A sentence that says why a replica of the handle's deployment does not run, if one fails."""
    details = await _details(handle)
    if details is None:
        return None
    return unplaced_start(details) or failed_start(details)


async def wait_until_all_run(handle: Any) -> None:
    """Wait for every replica, with a line of progress now and then. Raises StartError."""
    began = last_said = time.monotonic()
    while True:
        unplaced = None
        if details := await _details(handle):
            if details.status == "HEALTHY":
                return
            # Once one replica has started, Serve retries the others forever, and only says so.
            if failure := failed_start(details):
                raise StartError(failure)
            if details.status in ("DEPLOY_FAILED", "UNHEALTHY"):
                raise StartError(f"A replica could not start: {_last_line(details.message)}")
            unplaced = unplaced_start(details)
        now = time.monotonic()
        if now > last_said + _PROGRESS_SECONDS:
            last_said = now
            logger.info("%s", unplaced or f"Still loading, after {now - began:.0f} s.")
        await asyncio.sleep(0.2)


def failed_start(details: DeploymentDetails) -> str | None:
    """A sentence about the last start that failed. Serve keeps it until all replicas run."""
    if not details.message.startswith(_FAILURES):
        return None
    cause = _last_line(details.message)
    if cause.startswith(("ActorDiedError", "ActorUnavailableError")):
        cause = "Its process died, as it does when memory runs out."
    return f"A replica could not start: {_OUR_ERROR.sub('', cause)}"


def unplaced_start(details: DeploymentDetails) -> str | None:
    """A sentence about a replica that Ray has found no node for, if there is one."""
    for replica in details.replicas:
        waiting = replica.state == "STARTING" and replica.node_id is None
        if waiting and 0 < replica.start_time_s < time.time() - _PLACING_SECONDS:
            return (
                f"A replica has waited more than {_PLACING_SECONDS} s for a node with the CPUs "
                "and GPUs that it reserves; add one, or see `ray status`."
            )
    return None


async def _details(handle: Any) -> DeploymentDetails | None:
    try:
        return await ray_compat.deployment_details(handle)
    except RayError:  # The deployment does not exist yet, or the controller is restarting.
        return None


def _last_line(traceback: str) -> str:
    return traceback.strip().rpartition("\n")[2]
