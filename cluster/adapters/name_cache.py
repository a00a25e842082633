"""Resolves each request's name in Redis, and uses the last answer only while Redis is away."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass

from redis import RedisError

from ..registry.records import Record, Version
from ..registry.registry import Registry

_MAX_NAMES = 100_000
_MAX_LEARNED, _PAGE = 10_000, 200
_PATIENCE_SECONDS = 1.0  # With Redis, when there is a last answer to use in its place.


@dataclass(eq=False)
class _Lookup:
    name: str
    overtaken: bool = False
    """Its name has changed meanwhile, so its answer may be older than the one that is known."""


class NameCache:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._known = OrderedDict[str, dict[int | None, Version]]()
        """By name, the least recently used first, and then by number. None is the active one."""
        self._open: set[_Lookup] = set()
        self._changed: set[str] | None = None
        """The names that have changed while a page is under way."""

    async def resolve(self, name: str, number: int | None = None) -> Version | None:
        if self._registry.link.silent and (last := self._last(name, number)):
            return last
        self._open.add(lookup := _Lookup(name))
        try:
            if self._last(name, number):
                version = await self._registry.resolve(name, number, _PATIENCE_SECONDS)
            else:
                version = await self._registry.resolve(name, number)
        except RedisError:
            if last := self._last(name, number):
                return last
            raise
        finally:
            self._open.remove(lookup)
        if lookup.overtaken:
            pass
        elif version:
            self._remember(version, active=number is None)
        elif number is None:
            self._known.pop(name, None)
        else:
            self._known.get(name, {}).pop(number, None)
        return version

    async def learn_forever(self) -> None:
        """So that names outlast Redis though nobody has asked for them since the start."""
        while True:
            try:
                await self._learn()
            except RedisError:
                await asyncio.sleep(1)
            else:
                await asyncio.sleep(300)

    async def _learn(self) -> None:
        """The first names, and all that are pinned or have min_replicas."""
        after: str | None = ""
        for number in range(_MAX_LEARNED // _PAGE + 1):
            self._changed = changed = set[str]()
            try:
                if number == 0:
                    versions = await self._registry.steered()
                elif after is not None:
                    versions, after = await self._registry.page(after, _PAGE)
                else:
                    return
            finally:
                self._changed = None
            for version in versions:
                if version.name not in changed:
                    self._remember(version, active=True)

    def _last(self, name: str, number: int | None) -> Version | None:
        return self._known.get(name, {}).get(number)

    def _remember(self, version: Version, active: bool) -> None:
        known = self._known.setdefault(version.name, {})
        self._known.move_to_end(version.name)
        known[version.number] = version
        if active:
            known[None] = version
        while len(known) > self._registry.keep + 3:  # Other gateways' changes drop versions too.
            del known[min(number for number in known if number is not None)]
        if len(self._known) > _MAX_NAMES:
            self._known.popitem(last=False)

    def changed(self, record: Record) -> None:
        self._overtake(record.name)
        self._known.pop(record.name, None)
        for number in record.versions:
            if version := record.version(number):
                self._remember(version, active=number == record.activations[-1])

    def _overtake(self, name: str) -> None:
        if self._changed is not None:
            self._changed.add(name)
        for lookup in self._open:
            lookup.overtaken |= lookup.name == name

    async def settled(self) -> None:
        """Wait for the lookups that are under way now."""
        earlier = set(self._open)
        while earlier := earlier & self._open:
            await asyncio.sleep(0.01)
