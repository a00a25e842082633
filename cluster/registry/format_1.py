"""Reads a registry of format 1, which only Redis held. Its keys start with `lorafleet:{<fleet>}:`.

    about           a hash: `format`, and the fingerprints `base`, `rounded` and `layers`
    counters        name -> its last version number, which outlives a delete
    adapter:<name>  a hash: `active` -> number, `v:<number>` -> Content, `s:<number>` while that
                    version has never been active, `pinned`, `min_replicas`, `error` and `flag`
    dropped:<name>  the starts of the digests of versions that are no longer kept
    leases          gateway -> JSON that says when its lease `ends`

A gateway of format 1 refuses every change once `about` is gone, and goes on serving from the rest.
"""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .connection import RedisConnection
from .records import Content, Flag, Record

_BATCH = 1000
_OLD_CALL_SECONDS = 5.0  # How long a gateway of format 1 waits for Redis.
_READ_SECONDS = 60.0  # One reply may hold every name.


@dataclass
class Contents:
    """The contents of a format 1 registry, converted to the current format."""

    records: dict[str, str] = field(default_factory=dict)
    """Each name's record, as JSON."""
    errors: dict[str, str] = field(default_factory=dict)
    """Each name's last load error."""


class Format1:
    """Reads, freezes and deletes a fleet's format 1 keys in Redis, in order to migrate them."""

    def __init__(self, connection: RedisConnection, fleet: str) -> None:
        self._connection, self._prefix = connection, f"lorafleet:{{{fleet}}}:"
        self._about, self._frozen = f"{self._prefix}about", f"{self._prefix}frozen"

    async def _call(self, command: str, *arguments: object, **options: object) -> Any:
        async with self._connection.calling(_READ_SECONDS):
            return await getattr(self._connection.client, command)(*arguments, **options)

    async def about(self) -> dict[str, str]:
        """The registry's format and fingerprints. Empty if Redis has no such registry."""
        fields = await self._call("hgetall", self._about)
        return dict(fields or await self._call("hgetall", self._frozen))

    async def freeze(self) -> None:
        """Make running format 1 gateways refuse changes, and wait for their changes in progress."""
        if about := await self._call("hgetall", self._about):
            await self._call("hset", self._frozen, mapping=about)
            await self._call("delete", self._about)
        if await self.in_use():
            await asyncio.sleep(_OLD_CALL_SECONDS)

    async def in_use(self) -> bool:
        """Whether a gateway of format 1 still holds a lease."""
        now, _ = await self._call("time")
        leases = await self._call("hvals", f"{self._prefix}leases")
        return any(json.loads(lease)["ends"] > now for lease in leases)

    async def read(self) -> Contents:
        counters = await self._call("hgetall", f"{self._prefix}counters")
        listed = await self._call("zrange", f"{self._prefix}names", 0, -1)
        names, contents = sorted({*counters, *listed}), Contents()
        for start in range(0, len(names), _BATCH):
            pipeline = self._connection.client.pipeline(transaction=False)
            some = names[start : start + _BATCH]
            for name in some:
                pipeline.hgetall(f"{self._prefix}adapter:{name}")
                pipeline.smembers(f"{self._prefix}dropped:{name}")
            async with self._connection.calling(_READ_SECONDS):
                found = await pipeline.execute()
            for name, fields, dropped in zip(some, found[::2], found[1::2], strict=True):
                record = _record(name, int(counters.get(name, 0)), fields)
                contents.records[name] = record.updated(dropped=tuple(sorted(dropped))).as_json()
                if "error" in fields:
                    contents.errors[name] = fields["error"]
        return contents

    async def delete(self) -> None:
        """Delete the fleet's keys of format 1, and none of format 2."""
        cursor = None
        while cursor != 0:
            cursor, keys = await self._call("scan", cursor or 0, f"{self._prefix}[^2]*", _BATCH)
            keys = [key for key in keys if key != self._frozen]
            if keys:
                await self._call("unlink", *keys)
        await self._call("unlink", self._frozen)  # Last, so that a later start finishes the job.


def _record(name: str, last: int, fields: Mapping[str, str]) -> Record:
    """Convert a name's format 1 hash to a `Record`. `last` is the name's last version number."""
    if not fields:
        return Record(name=name, last=last)
    numbers = sorted(int(key[2:]) for key in fields if key.startswith("v:"))
    active = int(fields["active"])
    staged = tuple(n for n in numbers if f"s:{n}" in fields)
    return Record(
        name=name,
        last=max(last, *numbers),
        versions={n: Content.model_validate_json(fields[f"v:{n}"]) for n in numbers},
        # Format 1 kept no order of activations. Versions above the active one count as rolled back.
        activations=(*(n for n in numbers if n < active and n not in staged), active),
        staged=staged,
        pinned=fields.get("pinned") == "1",
        min_replicas=int(fields.get("min_replicas", 0)),
        flag=Flag(source=fields["flag"], digest=None) if "flag" in fields else None,
    )
