"""A registry on a real Redis and store, with blocking calls and made-up contents."""

import asyncio
from contextlib import contextmanager

from lorafleet.cluster.registry.connection import RedisConnection
from lorafleet.cluster.registry.opening import open_registry
from lorafleet.cluster.registry.records import Content
from lorafleet.cluster.registry.registry import Registry
from lorafleet.cluster.registry.rules import Patch
from lorafleet.cluster.store.store import locate_store
from lorafleet.worker.scheduler.slots import Capacity

KEEP = 3
ROOM = Capacity(slots=4, heads=2, bytes=100)


def content(digest, place="", **fields):
    usual = {"bytes": 1, "own_bytes": (1, 1), "tables": (), "vocab_size": 1, "created": 0}
    usual |= {"features": (), "warnings": (), "source": "here"}
    return Content(digest=digest, place=place, **usual | fields)


async def put(registry, name, digest, mode="activate", **fields):
    place = await registry.reserve(digest)
    return await registry.publish(name, content(digest, place, **fields), mode)


class Blocking:
    """No task runs between calls, so nothing is repaired until a test asks for it."""

    def __init__(self, loop, registry):
        self.run, self.wrapped = loop.run, registry

    def __getattr__(self, name):
        return lambda *args, **named: self.run(getattr(self.wrapped, name)(*args, **named))

    def open(self, rounded=("r",), layers=None):
        self.run(open_registry(self.wrapped, rounded, layers))

    def put(self, *arguments, **fields):
        return self.run(put(self.wrapped, *arguments, **fields))

    def patch(self, name, *arguments, **fields):
        return self.run(self.wrapped.patch(name, Patch(*arguments, **fields))).after

    def collected(self, holder="gateway", uses=(), seconds=30):
        places = self.renew(holder, seconds, max(self.garbage().values(), default=0), uses)
        if places and (places := self.removable(places)):
            self.removed(*places)
        return {place.partition("-")[0] for place in places}


@contextmanager
def connected(url, store_url, float32=False, base="base", opened=True):
    with asyncio.Runner() as loop:
        link, store = RedisConnection(url), locate_store(str(store_url))
        try:
            loop.run(link.open())
            wrapped = Registry(link, store, store.open(base), lambda: ROOM, KEEP, "app", float32)
            registry = Blocking(loop, wrapped)
            if opened:
                registry.open()
            yield registry
        finally:
            loop.run(link.close())
