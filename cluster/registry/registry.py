"""Names, their versions, and the leases on their files.

The store's journal is the truth, and Redis's mirror of it is what every read uses. Every call may
raise RedisError, and one that changes a name may raise Unavailable.
"""

import json
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import compress

from ...worker.scheduler.slots import Capacity
from ..errors import Unavailable
from ..names import EVERY_NAME
from ..store.store import Store
from . import rules, scripts
from .connection import RedisConnection
from .journal import Journal
from .mirror import Mirror
from .records import Change, Content, Flag, Record, Version, storable
from .replay import Replay
from .writer import Writer


class Registry:
    """One gateway's way to read and change a fleet's names. Open it with opening.py."""

    def __init__(
        self,
        connection: RedisConnection,
        store: Store,
        fleet: str,
        room: Callable[[], Capacity],
        keep: int,
        app: str,
        float32: bool = False,
    ) -> None:
        """`room()` is a replica's room for pins. `float32` is whether its adapters are float32.

        A name keeps `keep` versions. `app` is the Serve application that this gateway belongs to.
        """
        self.connection = connection
        self.fleet = fleet
        self.float32 = float32
        self.keep = keep
        self._room = room
        self._app = app
        self.mirror = Mirror(connection, fleet)
        self.journal = Journal(store)
        self.replay = Replay(self.mirror, self.journal)
        self._writer = Writer(self.mirror, self.journal, self.replay)

    async def reserve(self, digest: str) -> str:
        """The store's folder for this content, which counts as garbage until it is published."""
        place = f"{digest}-{secrets.token_hex(4)}"
        await self.replay.repair()  # Or the change's own repair would lose the reservation.
        return str(await self.mirror.run(scripts.RESERVE, digest, place))

    async def publish(self, name: str, content: Content, mode: rules.Mode) -> Change | None:
        """Make content, already in its reserved folder, a version of the name.

        Returns None if `mode` refuses. Raises Conflict if the name's pin would not fit.
        """

        async def edit(record: Record, changed: Mapping[str, Record]) -> Record:
            if await self.mirror.read("HGET", "places", content.digest) != content.place:
                await self.mirror.write("SADD", "doomed", content.place)
                raise Unavailable(
                    "The registration outlasted its lease, or Redis lost it; send it again."
                )
            if _is_about(await self.load_error(record), record.number_of(content.digest)):
                await self.mirror.write("HDEL", "errors", name)  # Its files are written anew.
            after = rules.publish(record, content, mode, self.keep)
            return await self._with_room_for_pin(record, after, changed)

        change = await self._writer.change(name, edit)
        return None if rules.refuses(change.before, content.digest, mode) else change

    async def patch(self, name: str, settings: rules.Patch) -> Change:
        """Apply a PATCH to a name. Raises NotFound or Conflict."""
        return await self._change(name, lambda record: rules.patch(record, settings))

    async def delete(self, name: str, number: int | None = None) -> Change:
        """Delete one version, or the whole name."""
        return await self._change(name, lambda record: rules.delete(record, number))

    async def withdraw(self, name: str, number: int, flag: Flag | None) -> Change:
        """Take back a version that `--adapter` has added, and restore the earlier `flag`."""

        async def edit(record: Record, _: Mapping[str, Record]) -> Record:
            return rules.withdraw(record, number, flag)

        return await self._writer.change(name, edit)

    async def note_flag(self, name: str, flag: Flag) -> None:
        """Remember what `--adapter` gave for a name, if that name exists."""
        await self._change(
            name, lambda record: record.updated(flag=flag) if record.active else record
        )

    async def _change(self, name: str, rule: Callable[[Record], Record]) -> Change:
        return await self._writer.change(
            name, lambda record, changed: self._with_room_for_pin(record, rule(record), changed)
        )

    async def _with_room_for_pin(
        self, before: Record, after: Record, changed: Mapping[str, Record]
    ) -> Record:
        """Check that a pinned record fits beside the other pins, and return it.

        Raises NoRoomToPin if not. `changed` has records that Redis lacks yet.
        """
        if after.pinned and after.active:
            placed = await self.with_placement_settings()
            active: dict[str, Version | None] = {version.name: version for version in placed}
            active |= {name: record.active for name, record in changed.items()}
            others = [version for name, version in active.items() if version and name != after.name]
            room = self._room()
            rules.require_room_to_pin(before.active, after.active, others, room, self.float32)
        return after

    async def note_load_error(self, name: str, number: int, message: str) -> None:
        """Keep why a version failed to load, in place of the name's last such error."""
        await self.mirror.run(scripts.NOTE_ERROR, name, storable(f"Version {number}: {message}"))

    async def load_error(self, record: Record) -> str | None:
        """A name's last load error, if its version is still kept. Only Redis holds it."""
        error: str | None = await self.mirror.read("HGET", "errors", record.name)
        return error if any(_is_about(error, number) for number in record.versions) else None

    async def record(self, name: str, seconds: float | None = None) -> Record:
        """A name's record. An unknown name's record has no versions."""
        return (await self.mirror.records([name], seconds))[0]

    async def resolve(
        self, name: str, number: int | None = None, seconds: float | None = None
    ) -> Version | None:
        """A name's active version, or the one with that `number`. None if there is none."""
        if number is not None:
            return (await self.record(name, seconds)).version(number)
        return next(iter(await self.mirror.active([name], seconds)), None)

    async def page(
        self, after: str, limit: int, prefixes: Collection[str] = EVERY_NAME
    ) -> tuple[list[Version], str | None]:
        """The active versions of the names after `after` that start with one of `prefixes`.

        They come in the order of their names, with the next page's `after` if there are more.
        """
        names: list[str] = []
        for prefix in sorted(prefixes):
            last = names[-1] if names else after  # One prefix may include the next.
            start = f"({last}" if last >= prefix else f"[{prefix}"
            end = f"({prefix}\x7f"
            most = limit + 1 - len(names)
            names += await self.mirror.read("ZRANGEBYLEX", "names", start, end, "LIMIT", 0, most)
            if len(names) > limit:
                break
        more_after = names[limit - 1] if len(names) > limit else None
        return await self.mirror.active(names[:limit]), more_after

    async def with_placement_settings(self) -> list[Version]:
        """The active versions of the names that are pinned or have min_replicas."""
        return await self.mirror.active(sorted(await self.mirror.read("SMEMBERS", "steered")))

    async def existing(self, versions: Sequence[tuple[str, int]]) -> set[tuple[str, int]]:
        """The given pairs of name and number, without those that are deleted or dropped."""
        records = await self.mirror.records(list({name for name, _ in versions}))
        kept = {(record.name, number) for record in records for number in record.versions}
        return kept.intersection(versions)

    async def referenced(self, digests: Sequence[str]) -> list[str]:
        """The given digests, without those that no version has."""
        return list(compress(digests, await self.mirror.fields("references", digests)))

    async def count(self) -> int:
        """How many names exist."""
        return int(await self.mirror.read("ZCARD", "names"))

    async def lead(self, holder: str, seconds: float) -> bool:
        """Take or keep the placement lease, unless another holder has it."""
        return await self.mirror.take_lock(holder, seconds, f"leader:{self._app}")

    async def garbage(self) -> dict[str, int]:
        """The oldest digests that no version has. Each has a stamp, which rises with time."""
        pairs = await self.mirror.read("ZRANGE", "garbage", 0, 4095, "WITHSCORES")
        return dict(zip(pairs[::2], map(int, pairs[1::2]), strict=True))

    async def renew(
        self, holder: str, seconds: float, seen: int = 0, uses: Collection[str] = ()
    ) -> list[str]:
        """Renew a gateway's lease on files, and return some of the doomed folders.

        The gateway promises to use no garbage up to the stamp `seen`, except the digests in `uses`.
        Garbage that every lease has given up is doomed: its folder is never used again.
        """
        lease = json.dumps({"seen": seen, "uses": list(uses)})
        return list(await self.mirror.run(scripts.RENEW, holder, seconds, lease))

    async def leave(self, holder: str) -> None:
        """End a gateway's lease on files."""
        await self.mirror.write("HDEL", "leases", holder)

    async def removable(self, places: Sequence[str]) -> list[str]:
        """The given folders that are still doomed once no change under way can land any more."""
        await self._writer.fence()
        return list(set(await self.mirror.read("SMEMBERS", "doomed")).intersection(places))

    async def removed(self, *places: str) -> None:
        """Note that these doomed folders are gone from the store."""
        await self.mirror.write("SREM", "doomed", *places)


def _is_about(error: str | None, number: int | None) -> bool:
    """Whether a stored load error names that version."""
    return error is not None and error.startswith(f"Version {number}:")
