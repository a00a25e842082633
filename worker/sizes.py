"""Numbers of bytes, for people."""

GIB = 2**30


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def from_gib(gib: float | None) -> int | None:
    return None if gib is None else max(1, int(gib * GIB))
