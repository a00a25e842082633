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
from .connection import CALL_SECONDS, RedisConnection
from .journal import Journal
from .mirror import Mirror
from .records import Change, Content, Flag, Record, Version
from .replay import Replay
from .writer import Writer


class Registry:
    def __init__(
        self,
        link: RedisConnection,
        store: Store,
        fleet: str,
        room: Callable[[], Capacity],
        keep: int,
        app: str,
        exact: bool = False,
    ) -> None:
        """Pins must fit `room()`, in float32 if `exact`. Names keep `keep` versions."""
        self.link, self.fleet, self.exact = link, fleet, exact
        self._room, self.keep, self._app = room, keep, app
        self.mirror, self.journal = Mirror(link, fleet), Journal(store)
        self.replay = Replay(self.mirror, self.journal)
        self._writer = Writer(self.mirror, self.journal, self.replay)

    async def reserve(self, digest: str) -> str:
        """The folder to write that content to. It is garbage until a version has it."""
        place = f"{digest}-{secrets.token_hex(4)}"
        await self.replay.repair()  # Or the change's own repair would lose the reservation.
        return str(await self.mirror.run(scripts.RESERVE, digest, place))

    async def publish(self, name: str, content: Content, mode: rules.Mode) -> Change | None:
        """Returns None if `mode` refuses. Raises Conflict if the name's pin would not fit."""

        async def edit(record: Record, changed: Mapping[str, Record]) -> Record:
            if await self.mirror.read("HGET", "places", content.digest) != content.place:
                await self.mirror.write("SADD", "doomed", content.place)
                raise Unavailable(
                    "The registration outlasted its lease, or Redis lost it; send it again."
                )
            if _is_about(await self.load_error(record), record.number_of(content.digest)):
                await self.mirror.write("HDEL", "errors", name)  # Its files are written anew.
            after = rules.publish(record, content, mode, self.keep)
            return await self._fitting(record, after, changed)

        change = await self._writer.change(name, edit)
        return None if rules.refuses(change.before, content.digest, mode) else change

    async def steer(self, name: str, steering: rules.Steering) -> Change:
        return await self._change(name, lambda record: rules.steer(record, steering))

    async def delete(self, name: str, number: int | None = None) -> Change:
        """Delete one version, or the whole name."""
        return await self._change(name, lambda record: rules.delete(record, number))

    async def note_flag(self, name: str, flag: Flag) -> None:
        await self._change(name, lambda record: record.but(flag=flag) if record.active else record)

    async def _change(self, name: str, rule: Callable[[Record], Record]) -> Change:
        return await self._writer.change(
            name, lambda record, changed: self._fitting(record, rule(record), changed)
        )

    async def _fitting(
        self, before: Record, after: Record, changed: Mapping[str, Record]
    ) -> Record:
        """`after`, unless its pin would not fit."""
        if after.pinned and after.active:
            active: dict[str, Version | None] = {each.name: each for each in await self.steered()}
            active |= {name: record.active for name, record in changed.items()}
            others = [each for name, each in active.items() if each and name != after.name]
            room, exact = self._room(), self.exact
            rules.require_room_to_pin(before.active, after.active, others, room, exact)
        return after

    async def note_load_error(self, name: str, number: int, message: str) -> None:
        text = f"Version {number}: {message}".encode(errors="replace")
        await self.mirror.run(scripts.NOTE_ERROR, name, text)

    async def load_error(self, record: Record) -> str | None:
        """The last error of a version that is still kept. Only Redis holds it."""
        error: str | None = await self.mirror.read("HGET", "errors", record.name)
        return error if any(_is_about(error, number) for number in record.versions) else None

    async def record(self, name: str, seconds: float = CALL_SECONDS) -> Record:
        """An unknown name's record has no versions."""
        return (await self.mirror.records([name], seconds))[0]

    async def resolve(
        self, name: str, number: int | None = None, seconds: float = CALL_SECONDS
    ) -> Version | None:
        """The active version, unless `number` names another."""
        if number is not None:
            return (await self.record(name, seconds)).version(number)
        return next(iter(await self.mirror.active([name], seconds)), None)

    async def page(
        self, after: str, limit: int, prefixes: Collection[str] = EVERY_NAME
    ) -> tuple[list[Version], str | None]:
        """Active versions in the order of their names, and where the next page starts, if any."""
        names: list[str] = []
        for prefix in sorted(prefixes):
            last = names[-1] if names else after  # One prefix may include the next.
            start, end = f"({last}" if last >= prefix else f"[{prefix}", f"({prefix}\x7f"
            most = limit + 1 - len(names)
            names += await self.mirror.read("ZRANGEBYLEX", "names", start, end, "LIMIT", 0, most)
            if len(names) > limit:
                break
        more_after = names[limit - 1] if len(names) > limit else None
        return await self.mirror.active(names[:limit]), more_after

    async def steered(self) -> list[Version]:
        """The active versions of the names that are pinned or have min_replicas."""
        return await self.mirror.active(sorted(await self.mirror.read("SMEMBERS", "steered")))

    async def existing(self, versions: Sequence[tuple[str, int]]) -> set[tuple[str, int]]:
        """Those of these names and numbers that are neither deleted nor dropped."""
        records = await self.mirror.records(list({name for name, _ in versions}))
        kept = {(record.name, number) for record in records for number in record.versions}
        return kept.intersection(versions)

    async def referenced(self, digests: Sequence[str]) -> list[str]:
        """Those of these digests that some version has."""
        return list(compress(digests, await self.mirror.fields("references", digests)))

    async def count(self) -> int:
        return int(await self.mirror.read("ZCARD", "names"))

    async def lead(self, holder: str, seconds: float) -> bool:
        """Take or keep the placement lease, unless another holder has it."""
        return await self.mirror.take(holder, seconds, f"leader:{self._app}")

    async def garbage(self) -> dict[str, int]:
        """The oldest garbage, with its stamps."""
        pairs = await self.mirror.read("ZRANGE", "garbage", 0, 4095, "WITHSCORES")
        return dict(zip(pairs[::2], map(int, pairs[1::2]), strict=True))

    async def renew(
        self, holder: str, seconds: float, seen: int = 0, uses: Collection[str] = ()
    ) -> list[str]:
        """Promise to use no garbage up to the stamp `seen`, but for `uses`.

        Garbage that every lease has given up is doomed. Returns folders that are.
        """
        lease = json.dumps({"seen": seen, "uses": list(uses)})
        return list(await self.mirror.run(scripts.RENEW, holder, seconds, lease))

    async def leave(self, holder: str) -> None:
        await self.mirror.write("HDEL", "leases", holder)

    async def removable(self, places: Sequence[str]) -> list[str]:
        """Those of these doomed folders that the journal, too, will never have a version in."""
        await self._writer.fence()
        return list(set(await self.mirror.read("SMEMBERS", "doomed")).intersection(places))

    async def removed(self, *places: str) -> None:
        await self.mirror.write("SREM", "doomed", *places)


def _is_about(error: str | None, number: int | None) -> bool:
    return error is not None and error.startswith(f"Version {number}:")
