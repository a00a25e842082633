"""The bytes of a changing set of adapters, kept without ever adding them all up."""

from collections import Counter

from ...kernels.weights import Footprint


class AdapterBytes:
    """A whole table counts once, however many adapters share it."""

    def __init__(self) -> None:
        self.bytes = 0
        self._tables = Counter[str]()

    def cost(self, adapter: Footprint) -> int:
        """What adding it would add."""
        tables = adapter.table_bytes.items()
        return adapter.own_bytes + sum(size for table, size in tables if not self._tables[table])

    def add(self, adapter: Footprint) -> None:
        self.bytes += self.cost(adapter)
        self._tables.update(adapter.table_bytes.keys())

    def remove(self, adapter: Footprint) -> None:
        for table in adapter.table_bytes:
            self._tables[table] -= 1
            if not self._tables[table]:
                del self._tables[table]
        self.bytes -= self.cost(adapter)
