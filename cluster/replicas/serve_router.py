"""Makes Serve obey the gateway. Serve's controller imports this, so it must not bring torch."""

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
        wanted = pending_request.kwargs.get("replica")
        chosen = [each for each in candidate_replicas if each.replica_id.unique_id == wanted]
        return [chosen or candidate_replicas]
