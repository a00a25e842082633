"""Values on which all replicas of a deployment agree: the first replica to offer one decides."""

from dataclasses import dataclass

from ray import serve
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

_NAMESPACE = "lorafleet"


@dataclass(frozen=True)
class Agreement:
    """One deployment's values. Ray keeps them, so they outlast every replica."""

    prefix: str

    @staticmethod
    def of_this_replica(build: str = "") -> "Agreement":
        """`build` sets apart deployments of one config, to which Serve gives the same version."""
        context = serve.get_replica_context()
        return Agreement(f"{context.app_name}/{context.code_version}/{build}")

    def find(self, topic: str) -> str | None:
        """The value, if a replica has offered one."""
        value = _internal_kv_get(f"{self.prefix}/{topic}", namespace=_NAMESPACE)
        return None if value is None else bytes(value).decode()

    def text(self, topic: str, offer: str) -> str:
        key = f"{self.prefix}/{topic}"
        _internal_kv_put(key, offer, overwrite=False, namespace=_NAMESPACE)
        return bytes(_internal_kv_get(key, namespace=_NAMESPACE)).decode()

    def number(self, topic: str, offer: int) -> int:
        return int(self.text(topic, str(offer)))
