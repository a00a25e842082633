"""Numbers of bytes as people write and read them, in settings and in messages."""

GIB = 2**30


def size(count: float) -> str:
    """A number of bytes in the largest unit that fits, such as "12 MiB" or "1.5 GiB"."""
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def from_gib(gib: float | None) -> int | None:
    """Convert a setting in GiB to bytes. The result is at least 1, since 0 would read as unset."""
    return None if gib is None else max(1, int(gib * GIB))
