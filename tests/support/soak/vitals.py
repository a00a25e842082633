"""What a server holds while it is at rest."""

from contextlib import suppress
from statistics import median

import psutil
import redis
from servers import wait_for

from lorafleet.models import sandbox

_SLACK = {"MB": 20, "threads": 8, "descriptors": 16, "sandboxes": 8, "keys": 4, "strays": 0}
"""How much each may rise, since pools fill and allocators keep what they were given."""
_COLD_SLACK = _SLACK | {"threads": 24}
"""The same while the thread pools still fill. A thread lost with each load would exceed it."""


def _start_time(process):
    with suppress(psutil.NoSuchProcess):
        return process.create_time()
    return 0


def _usage(processes):
    """Add up what the processes hold.

    A pool starts further sandboxes whenever it is busy, which is no leak. So they are counted, and
    only the oldest of each program is measured.
    """
    found, programs = dict.fromkeys(("MB", "threads", "descriptors", "sandboxes"), 0), set()
    for process in sorted(processes, key=_start_time):
        with suppress(psutil.NoSuchProcess), process.oneshot():
            command = tuple(process.cmdline())
            if sandbox.__file__ in command:
                found["sandboxes"] += 1
                if command in programs:
                    continue
                programs.add(command)
            memory = process.memory_info()
            found["MB"] += (memory.rss - memory.shared) / 1e6
            found["threads"] += process.num_threads()
            found["descriptors"] += process.num_fds()
    return found


def _family(replica):
    own = [psutil.Process(pid) for pid in replica["pids"]]
    return {*own, *(child for each in own for child in each.children(recursive=True))}


def measure(server, lasting, kept):
    """`lasting` is the replica that is never killed, and `kept` the names' versions' digests.

    Names come and go, so the keys and the store's folders count only beyond those that they need.
    """
    digests = {digest for versions in kept.values() for digest in versions.values()}
    store = server.data / "store"

    def stored():
        return sorted(path.name.partition("-")[0] for path in store.glob("adapters/*"))

    wait_for(lambda: stored() == sorted(digests))
    families = {each["id"]: _family(each) for each in server.replicas()}
    gateway = psutil.Process(server.process.pid)
    rest = set(server.processes()).difference([gateway], *families.values())
    parts = {"gateway": [gateway], "replica": families[lasting], "Ray and Redis": rest}
    found = {(part, unit): n for part, own in parts.items() for unit, n in _usage(own).items()}

    (socket,) = server.temporary.glob("*/redis.sock")
    with redis.Redis(unix_socket_path=str(socket), decode_responses=True) as client:
        keys = {key.partition("}:")[2] for key in client.scan_iter()}
    needed = {f"{kind}:{name}" for name in kept if kept[name] for kind in ("adapter", "dropped")}
    found["Redis", "keys"] = len(keys - needed)
    found["store", "strays"] = len(list(store.glob("staging/*/*/")))
    return found


def growth(samples, warm):
    """Whatever rose by more than its slack, from the second quarter of the samples to the last."""
    quarter = max(1, len(samples) // 4)
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    rises = {key: median(s[key] for s in late) - median(s[key] for s in early) for key in late[0]}
    slack = _SLACK if warm else _COLD_SLACK
    return {key: rise for key, rise in rises.items() if rise > slack[key[1]]}
