"""The Serve request router that follows the gateway's choice of replica.

Serve's controller imports this module, so it must not bring torch with it.
"""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class ChosenReplicaRouter(RequestRouter):
    """Sends a request to the replica that the gateway named, or to any if that one is gone."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # Or Serve spins when all are full.
        wanted = pending_request.kwargs.get("replica_id")
        for replica in candidate_replicas:
            if replica.replica_id.unique_id == wanted:
                return [[replica]]
        return [candidate_replicas]
