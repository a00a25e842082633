"""The memory that Linux's control groups leave this process, as a container or systemd sets it."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Version(NamedTuple):
    """The files in which one version of cgroups keeps a group's memory limits and use."""

    folder: str
    limits: tuple[str, ...]
    """The names of the files that hold a limit."""
    held: tuple[str, ...]
    """The fields of memory.stat that count memory that cannot be reclaimed, unlike cached files."""


_V1 = _Version("memory", ("memory.limit_in_bytes",), ("total_rss", "total_shmem"))
# Past memory.high, which is systemd's MemoryHigh=, a process lives on but hardly runs.
_V2 = _Version("", ("memory.max", "memory.high"), ("anon", "shmem"))


def room_under_limits() -> Iterator[int]:
    """The bytes left under each memory limit of this process's cgroup and of its ancestors."""
    for version, group in _own_groups():
        # A container sees only the last of these ancestors, where its own group is mounted.
        for ancestor in (group, *group.parents):
            yield from _room_in(_MOUNT / version.folder / ancestor, version)


def _own_groups() -> Iterator[tuple[_Version, Path]]:
    """The groups that this process is in, each as a path below its version's mount."""
    for line in _read(_MEMBERSHIP).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            yield _V2, Path(path.lstrip("/"))
        elif "memory" in controllers.split(","):
            yield _V1, Path(path.lstrip("/"))


def _room_in(group: Path, version: _Version) -> Iterator[int]:
    """The bytes that are left under each limit of one group."""
    stats = dict(line.partition(" ")[::2] for line in _read(group / "memory.stat").splitlines())
    held = sum(int(stats.get(field, 0)) for field in version.held)
    # Only v1 has this field, which shows the limits of groups that are out of a container's sight.
    limits = [stats.get("hierarchical_memory_limit", "")]
    limits += [_read(group / name).strip() for name in version.limits]
    return (max(int(limit) - held, 0) for limit in limits if limit.isdigit())


def _read(path: Path) -> str:
    """The file's text, which is empty if this system or this group has no such file."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
