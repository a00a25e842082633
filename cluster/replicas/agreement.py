"""Values on which all replicas of a deployment agree: the first replica to offer one decides."""

from dataclasses import dataclass

from ray import serve

from .. import ray_compat


@dataclass(frozen=True)
class Agreement:
    """One deployment's agreed values, by topic. Ray keeps them, so they outlast every replica."""

    prefix: str

    @staticmethod
    def of_this_replica(build_id: str = "") -> "Agreement":
        """The agreement of the calling replica's deployment.

        `build_id` distinguishes deployments that have the same config, since Serve gives those the
        same code version.
        """
        context = serve.get_replica_context()
        return Agreement(f"{context.app_name}/{context.code_version}/{build_id}")

    def find(self, topic: str) -> str | None:
        """The agreed value, if a replica has offered one."""
        return ray_compat.kv_get(f"{self.prefix}/{topic}")

    def text(self, topic: str, offer: str) -> str:
        """The agreed text, which is `offer` if no replica has offered one before."""
        return ray_compat.kv_setdefault(f"{self.prefix}/{topic}", offer)

    def number(self, topic: str, offer: int) -> int:
        """The agreed number, which is `offer` if no replica has offered one before."""
        return int(self.text(topic, str(offer)))
