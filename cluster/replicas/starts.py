"""Why a replica does not start. Serve retries in silence, and only its status has the cause."""

import re
import time
from typing import Any

from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.schema import DeploymentDetails

_FAILURES = ("A replica failed to start", "The deployment failed to start")
_OUR_ERROR = re.compile(r"^.*\blorafleet[\w.]+: ")
_PLACING_SECONDS = 60


async def deployment_details(handle: Any) -> DeploymentDetails | None:
    """Serve's account of a handle's deployment, or None while it has none to give."""
    client = _get_global_client()
    assert client is not None
    ask = client._controller.get_deployment_details
    try:
        details: DeploymentDetails = await ask.remote(handle.app_name, handle.deployment_name)
    except RayError:  # The deployment does not exist yet, or the controller is restarting.
        return None
    return details


def failed_start(details: DeploymentDetails) -> str | None:
    """The sentence about the last start that failed. It stays until all replicas run."""
    if not details.message.startswith(_FAILURES):
        return None
    cause = details.message.strip().rpartition("\n")[2]  # Of a traceback.
    if cause.startswith(("ActorDiedError", "ActorUnavailableError")):
        cause = "Its process died, as it does when memory runs out."
    return f"A replica could not start: {_OUR_ERROR.sub('', cause)}"


def unplaced_start(details: DeploymentDetails) -> str | None:
    """The sentence about a replica that Ray has found no node for, if there is one."""
    for replica in details.replicas:
        waiting = replica.state == "STARTING" and replica.node_id is None
        if waiting and 0 < replica.start_time_s < time.time() - _PLACING_SECONDS:
            return (
                f"A replica has waited more than {_PLACING_SECONDS} s for a node with the CPUs "
                "and GPUs that it reserves; add one, or see `ray status`."
            )
    return None
