"""Which adapter is in which of the back end's slots. All others wait in host memory."""

from collections import OrderedDict
from collections.abc import Container

from headrace.models.adapters import Adapter


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self.library: dict[str, Adapter] = {}
        self.arrivals: dict[int, Adapter] = {}  # the back end gets them between passes
        self._keys: OrderedDict[int, str | None] = OrderedDict.fromkeys(range(count))  # least recently given first

    def find(self, key: str, busy: Container[int]) -> int | None:
        """The slot that has this adapter, or else one that could."""
        if held := [slot for slot, tenant in self._keys.items() if tenant == key]:
            return held[0]
        return min((slot for slot in self._keys if slot not in busy), key=self._claim, default=None)

    def give(self, slot: int, key: str) -> None:
        if self._keys[slot] != key:
            self._keys[slot], self.arrivals[slot] = key, self.library[key]
        self._keys.move_to_end(slot)

    def _claim(self, slot: int) -> int:
        tenant = self.library.get(self._keys[slot] or "")
        return 1 + tenant.pinned if tenant else 0
