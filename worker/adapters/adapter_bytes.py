"""A running total of the memory that a set of adapters takes, updated as they come and go."""

from collections import Counter

from ...kernels.weights import Footprint


class AdapterBytes:
    """The total bytes of a changing set of adapters.

    A whole embedding or head counts once, however many adapters share it.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._table_users = Counter[str]()

    def cost(self, adapter: Footprint) -> int:
        """The bytes by which `add` would raise the total."""
        tables = adapter.table_bytes.items()
        new_tables = sum(size for table, size in tables if table not in self._table_users)
        return adapter.own_bytes + new_tables

    def add(self, adapter: Footprint) -> None:
        self.bytes += self.cost(adapter)
        self._table_users.update(adapter.table_bytes.keys())

    def remove(self, adapter: Footprint) -> None:
        for table in adapter.table_bytes:
            self._table_users[table] -= 1
            if not self._table_users[table]:
                del self._table_users[table]
        self.bytes -= self.cost(adapter)
