"""Names, versions and leases in Redis. Every call may raise RedisError.

Every key starts with `lorafleet:{<fleet id>}:`.

    about           a hash: `format`, and the fingerprints `base`, `rounded` and `layers`
    names           a sorted set, for paging
    adapter:<name>  a hash: `active` -> number, `v:<number>` -> Content, `d:<digest>` -> number,
                    `s:<number>` while that version has never been active, `pinned`,
                    `min_replicas`, `error` -> the last load error, `flag` -> the source that
                    --adapter last gave
    dropped:<name>  the starts of the digests of versions that are no longer kept
    counters        name -> its last version number, which outlives a delete
    steered         the names that are pinned or have min_replicas
    pins            name -> what its pin takes
    references      digest -> how many versions have it
    places          digest -> its folder in the store
    garbage         digests that no version has, sorted by the stamp at which that last began
    stamp           the last stamp
    leases          gateway -> when it ends, the last stamp it has seen, and the garbage it uses
    doomed          folders to remove, which are never used again
    leader:<app>    the gateway that places adapters on a Serve application's replicas
"""

import json
import logging
import secrets
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any, Literal

from redis import RedisError

from ...worker.sizes import size
from ...worker.slots import Capacity
from ..errors import Conflict, StartError, Unavailable
from ..names import EVERY_NAME
from . import scripts
from .records import Change, Content, History, Version
from .redis_link import CALL_SECONDS, Link

logger = logging.getLogger(__name__)

FORMAT = 1
_NEWER = f"The registry has format {{}}, and this release reads format {FORMAT}; upgrade lorafleet."
_OTHER_BASE = "The registry belongs to another base model; use another --data-dir or --store-url."
_LOST = "Redis has lost the registry; restore its data, or restart lorafleet to begin an empty one."

Mode = Literal["activate", "stage", "create", "once"]
"""What publishing does to a name that exists: switch to it, only add it, refuse, or switch to it
unless the name has ever had it."""


class Registry:
    def __init__(
        self, link: Link, fleet: str, capacity: Capacity, keep: int, app: str, exact: bool = False
    ) -> None:
        """Pins must leave room in `capacity`, in float32 if `exact`. Names keep `keep` versions."""
        self.link, self.exact = link, exact
        self._redis, self._prefix = link.client, f"lorafleet:{{{fleet}}}:"
        self._capacity, self.keep, self._app = capacity, keep, app
        room = {"slots": capacity.slots - 1, "heads": capacity.heads - 1, "bytes": capacity.bytes}
        self._room = json.dumps(room | {"width": 1 + exact})
        self._scripts: dict[str, Any] = {}
        self._lost = False

    async def open(self, base: str, rounded: Sequence[str], layers: str | None) -> bool:
        """Returns whether it is new. `layers` tells dense bases apart; a quantized one has none."""
        ours = {"format": str(FORMAT), "base": base, "rounded": " ".join(rounded)}
        new = not await self._call("exists", "about")
        for field, value in ours.items():
            await self._call("hsetnx", "about", field, value)
            found = await self._call("hget", "about", field)
            if set(found.split()).isdisjoint(value.split()):
                raise StartError(_NEWER.format(found) if field == "format" else _OTHER_BASE)
        if layers and not await self.count():
            await self._call("hsetnx", "about", "layers", layers)
        if layers and (found := await self._call("hget", "about", "layers")) != layers:
            if found:
                raise StartError(_OTHER_BASE)
            logger.warning(
                "The adapters were registered on a quantized checkpoint, so a fine-tune that is "
                "merged into this base's layers would go unnoticed."
            )
        return new

    async def _require_intact(self) -> None:
        """Call it before trusting that something is absent, and before a change.

        A Redis that hangs so gets no change, which it would apply whenever it wakes.
        """
        was_lost, self._lost = self._lost, not await self._call("exists", "about")
        if self._lost:
            if not was_lost:
                logger.error("%s Known adapters serve; changes get a 503.", _LOST)
            self.link.on_error()
            raise RedisError(_LOST)

    def _adapter(self, name: str) -> str:
        return f"{self._prefix}adapter:{name}"

    async def _run(
        self, script: str, keys: Sequence[str], *arguments: object, seconds: float = CALL_SECONDS
    ) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(script)
        async with self.link.calling(seconds):
            return await self._scripts[script](keys, arguments)

    def _keys(self, name: str = "") -> list[str]:
        own = (f"{key}:{name}" for key in scripts.ADAPTER_KEYS)
        return [self._prefix + key for key in (*own, *scripts.SHARED_KEYS)]

    async def _call(self, command: str, key: str, *arguments: object, **options: object) -> Any:
        async with self.link.calling():
            return await getattr(self._redis, command)(self._prefix + key, *arguments, **options)

    async def reserve(self, digest: str) -> str:
        """The folder to write that content to. It is garbage until a version has it."""
        await self._require_intact()
        place = f"{digest}-{secrets.token_hex(4)}"
        return str(await self._run(scripts.RESERVE, self._keys(), digest, place))

    async def publish(self, name: str, content: Content, mode: Mode) -> Change | None:
        """Returns None if `mode` refuses. Raises Conflict if the name's pin would not fit."""
        fields = content.digest, content.place, content.model_dump_json(), mode, self.keep
        await self._require_intact()
        reply = await self._run(scripts.PUBLISH, self._keys(name), name, *fields, self._room)
        return self._change(name, reply)

    async def steer(
        self,
        name: str,
        number: int | None = None,
        pinned: bool | None = None,
        min_replicas: int | None = None,
    ) -> Change | None:
        """Set all that is given, or nothing. Returns None for an unknown name or version."""
        fields = ("" if each is None else int(each) for each in (number, pinned, min_replicas))
        await self._require_intact()
        reply = await self._run(scripts.STEER, self._keys(name), name, *fields, self._room)
        return self._change(name, reply)

    def _change(self, name: str, reply: list[Any]) -> Change | None:
        room = self._capacity
        lacking = {
            "slots": f"no unpinned slot: --max-loras is {room.slots}",
            "heads": f"no unpinned place for whole tables: --max-heads is {room.heads}",
            "bytes": f"no memory for adapters: --adapter-cache-gib is {size(room.bytes)}",
        }
        if reply[0] in lacking:
            raise Conflict(f'The pin of "{name}" would leave {lacking[reply[0]]}.')
        if reply[0] == "expired":
            raise Unavailable("The registration outlasted its lease; send it again.")
        if reply[0] != "done":
            return None
        number, record, active_record, (active_number, *steering), before, dropped = reply[1:]
        active = _version(name, active_number, *steering, active_record)
        old = Content.model_validate_json(before).digest if before else None
        return Change(
            version=_version(name, number, *steering, record),
            active=active,
            replaced=None if old == active.content.digest else old,
            created=old is None,
            dropped=tuple(map(int, dropped)),
        )

    async def delete(self, name: str) -> bool:
        await self._require_intact()
        return bool(await self._run(scripts.DELETE, self._keys(name), name))

    async def note_load_error(self, name: str, number: int, message: str) -> None:
        await self._note(name, f"v:{number}", "error", f"Version {number}: {message}")

    async def note_flag(self, name: str, source: str) -> None:
        await self._note(name, "active", "flag", source)

    async def _note(self, name: str, required: str, field: str, text: str) -> None:
        keys, value = [self._adapter(name)], text.encode(errors="replace")
        await self._run(scripts.SET_IF_FIELD_EXISTS, keys, required, field, value)

    async def has_flag(self, name: str, source: str) -> bool:
        noted = await self._call("hget", f"adapter:{name}", "flag")
        return bool(noted == source.encode(errors="replace").decode())

    async def resolve(
        self, name: str, number: int | None = None, seconds: float = CALL_SECONDS
    ) -> Version | None:
        """The active version, unless `number` names another."""
        wanted = [] if number is None else [number]
        (row,) = await self._run(scripts.RESOLVE, [self._adapter(name)], *wanted, seconds=seconds)
        if not row[-1]:
            await self._require_intact()
        return _version(name, *row) if row[-1] else None

    async def _versions(self, names: list[str]) -> list[Version]:
        if not names:
            await self._require_intact()
            return []
        found = await self._run(scripts.RESOLVE, list(map(self._adapter, names)))
        return [_version(name, *row) for name, row in zip(names, found, strict=True) if row[-1]]

    async def page(
        self, after: str, limit: int, prefixes: Collection[str] = EVERY_NAME
    ) -> tuple[list[Version], str | None]:
        """Active versions in the order of their names, and where the next page starts, if any."""
        names: list[str] = []
        for prefix in sorted(prefixes):
            last = names[-1] if names else after  # One prefix may include the next.
            start, end = f"({last}" if last >= prefix else f"[{prefix}", f"({prefix}\x7f"
            names += await self._call("zrangebylex", "names", start, end, 0, limit + 1 - len(names))
            if len(names) > limit:
                break
        return await self._versions(names[:limit]), names[limit - 1] if len(names) > limit else None

    async def steered(self) -> list[Version]:
        """The active versions of the names that are pinned or have min_replicas."""
        names = sorted(await self._call("smembers", "steered"))
        return await self._versions(names)

    async def existing(self, versions: Sequence[tuple[str, int]]) -> set[tuple[str, int]]:
        """Those of these names and numbers that are neither deleted nor dropped."""
        keys, fields = [self._adapter(n) for n, _ in versions], (f"v:{n}" for _, n in versions)
        return set(compress(versions, await self._run(scripts.HAVE_FIELDS, keys, *fields)))

    async def referenced(self, digests: Sequence[str]) -> list[str]:
        """Those that some version has."""
        counts = await self._call("hmget", "references", digests) if digests else []
        return list(compress(digests, counts))

    async def count(self) -> int:
        return int(await self._call("zcard", "names"))

    async def history(self, name: str) -> History | None:
        if not (fields := await self._call("hgetall", f"adapter:{name}")):
            await self._require_intact()
            return None
        steering = fields.get("pinned"), fields.get("min_replicas")
        numbers = sorted((field[2:] for field in fields if field.startswith("v:")), key=int)
        versions = {n: _version(name, n, *steering, fields[f"v:{n}"]) for n in numbers}
        staged = frozenset(int(n) for n in numbers if f"s:{n}" in fields)
        active = versions[fields["active"]]
        return History(active, tuple(versions.values()), staged, fields.get("error"))

    async def lead(self, holder: str, seconds: float) -> bool:
        """Take or keep the placement lease, unless another holder has it."""
        keys = [f"{self._prefix}leader:{self._app}"]
        return bool(await self._run(scripts.LEAD, keys, holder, max(1, int(seconds * 1000))))

    async def garbage(self) -> dict[str, int]:
        """The oldest garbage, with its stamps."""
        return dict(
            await self._call("zrange", "garbage", 0, 4095, withscores=True, score_cast_func=int)
        )

    async def renew(
        self, holder: str, seconds: float, seen: int = 0, uses: Collection[str] = ()
    ) -> list[str]:
        """Promise to use no garbage up to the stamp `seen`, but for `uses`.

        Garbage that every lease has given up is doomed. Returns folders that are.
        """
        lease = json.dumps({"seen": seen, "uses": list(uses)})
        return list(await self._run(scripts.RENEW, self._keys(), holder, seconds, lease))

    async def leave(self, holder: str) -> None:
        await self._call("hdel", "leases", holder)

    async def removed(self, *places: str) -> None:
        await self._call("srem", "doomed", *places)


def _version(name: str, *row: Any) -> Version:
    number, pinned, min_replicas, record = row
    content = Content.model_validate_json(record)
    return Version(name, int(number), content, pinned == "1", int(min_replicas or 0))
