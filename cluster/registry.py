"""Names and versions in Redis. Each change is one script, so it happens whole or not at all.

Every key starts with `lorafleet:{<fleet id>}:`.

    format          this layout's version
    names           a sorted set, for paging
    adapter:<name>  a hash: `active` -> number, `v:<number>` -> Content, `d:<digest>` -> number,
                    `error` -> the last load error
    counters        name -> its last version number, which outlives a delete
    references      digest -> how many versions have it
    garbage         digests that no version has any more, until their files are removed
"""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel
from redis.asyncio import Redis

from .errors import StartError

FORMAT = 1

Mode = Literal["activate", "stage", "create"]
"""What publishing does to a name that exists: switch to it, only add it, or refuse."""

_PUBLISH = """
local adapter, names, counters, references, garbage = unpack(KEYS)
local name, digest, record, mode = unpack(ARGV)
local created = redis.call('EXISTS', adapter) == 0
if mode == 'create' and not created then
  if redis.call('HEXISTS', references, digest) == 0 then redis.call('SADD', garbage, digest) end
  return false
end
local number = redis.call('HGET', adapter, 'd:' .. digest)
if not number then
  number = redis.call('HINCRBY', counters, name, 1)
  redis.call('HSET', adapter, 'v:' .. number, record, 'd:' .. digest, number)
  redis.call('HINCRBY', references, digest, 1)
  redis.call('SREM', garbage, digest)
  redis.call('ZADD', names, 0, name)
end
if created or mode ~= 'stage' then redis.call('HSET', adapter, 'active', number) end
if string.match(redis.call('HGET', adapter, 'error') or '', '^Version ' .. number .. ':') then
  redis.call('HDEL', adapter, 'error') -- Its files have just been written anew.
end
return {number, redis.call('HGET', adapter, 'v:' .. number), created and 1 or 0}
"""
_DELETE = """
local adapter, names, counters, references, garbage = unpack(KEYS)
for _, field in ipairs(redis.call('HKEYS', adapter)) do
  local digest = string.match(field, '^d:(.*)')
  if digest and redis.call('HINCRBY', references, digest, -1) == 0 then
    redis.call('HDEL', references, digest)
    redis.call('SADD', garbage, digest)
  end
end
redis.call('ZREM', names, ARGV[1])
return redis.call('DEL', adapter)
"""
_SET_IF_VERSION_EXISTS = """
if redis.call('HEXISTS', KEYS[1], 'v:' .. ARGV[1]) == 0 then return 0 end
redis.call('HSET', KEYS[1], ARGV[2], ARGV[3])
return 1
"""
_RESOLVE = """
local found = {}
for index, adapter in ipairs(KEYS) do
  local number = ARGV[1] or redis.call('HGET', adapter, 'active') or ''
  found[index] = {number, redis.call('HGET', adapter, 'v:' .. number)}
end
return found
"""


class Content(BaseModel, frozen=True):
    """The stored record of a version."""

    digest: str
    bytes: int
    vocab_size: int
    features: tuple[str, ...]
    warnings: tuple[str, ...]
    source: str
    created: int


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    content: Content


@dataclass(frozen=True)
class History:
    active: Version
    versions: tuple[Version, ...]
    load_error: str | None


class Registry:
    def __init__(self, redis: Redis, fleet: str) -> None:
        """`redis` must decode its responses."""
        self._redis: Any = redis  # Its annotations cover the blocking client too.
        self._prefix = f"lorafleet:{{{fleet}}}:"
        self._publish, self._delete, self._set, self._resolve = map(
            redis.register_script, (_PUBLISH, _DELETE, _SET_IF_VERSION_EXISTS, _RESOLVE)
        )

    async def open(self) -> None:
        await self._redis.setnx(self._prefix + "format", FORMAT)
        if (found := await self._redis.get(self._prefix + "format")) != str(FORMAT):
            raise StartError(
                f"The registry has format {found}, and this release reads format {FORMAT}; "
                "upgrade lorafleet."
            )

    def _adapter(self, name: str) -> str:
        return f"{self._prefix}adapter:{name}"

    def _keys(self, name: str) -> list[str]:
        shared = ("names", "counters", "references", "garbage")
        return [self._adapter(name), *(self._prefix + key for key in shared)]

    async def publish(self, name: str, content: Content, mode: Mode) -> tuple[Version, bool] | None:
        """Returns the version and whether the name is new, or None if `mode` refuses."""
        arguments = [name, content.digest, content.model_dump_json(), mode]
        if reply := await self._publish(self._keys(name), arguments):
            number, record, created = reply
            return Version(name, int(number), Content.model_validate_json(record)), bool(created)
        return None

    async def activate(self, name: str, number: int) -> bool:
        return bool(await self._set([self._adapter(name)], [number, "active", number]))

    async def note_load_error(self, name: str, number: int, message: str) -> None:
        text = f"Version {number}: {message}".encode(errors="replace")
        await self._set([self._adapter(name)], [number, "error", text])

    async def delete(self, name: str) -> bool:
        return bool(await self._delete(self._keys(name), [name]))

    async def resolve(self, name: str, number: int | None = None) -> Version | None:
        """The active version, unless `number` names another."""
        return next(iter(await self._versions([name], number)), None)

    async def _versions(self, names: list[str], number: int | None = None) -> list[Version]:
        keys = [self._adapter(name) for name in names]
        found = await self._resolve(keys, [] if number is None else [number])
        return [
            Version(name, int(own), Content.model_validate_json(record))
            for name, (own, record) in zip(names, found, strict=True)
            if record
        ]

    async def page(self, after: str, limit: int) -> tuple[list[Version], str | None]:
        """Active versions in the order of their names, and where the next page starts, if any."""
        names = await self._redis.zrangebylex(
            self._prefix + "names", f"({after}", "+", 0, limit + 1
        )
        return await self._versions(names[:limit]), names[limit - 1] if len(names) > limit else None

    async def count(self) -> int:
        return int(await self._redis.zcard(self._prefix + "names"))

    async def history(self, name: str) -> History | None:
        if not (fields := await self._redis.hgetall(self._adapter(name))):
            return None
        numbers = sorted(int(field[2:]) for field in fields if field.startswith("v:"))
        versions = {
            n: Version(name, n, Content.model_validate_json(fields[f"v:{n}"])) for n in numbers
        }
        return History(
            versions[int(fields["active"])], tuple(versions.values()), fields.get("error")
        )

    async def has_had(self, name: str, digest: str) -> bool:
        return bool(await self._redis.hexists(self._adapter(name), f"d:{digest}"))

    async def garbage(self) -> set[str]:
        return set(await self._redis.smembers(self._prefix + "garbage"))

    async def collected(self, digest: str) -> None:
        await self._redis.srem(self._prefix + "garbage", digest)
