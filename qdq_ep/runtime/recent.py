"""Which of some things were used last, so that the others can free their activations."""

import threading

_WARM = 3


class Recent[T]:
    def __init__(self) -> None:
        self.items: list[T] = []
        self._lock = threading.Lock()

    def use(self, item: T) -> list[T]:
        """Returns what is no longer among the latest few."""
        if self.items and self.items[-1] is item:
            return []
        with self._lock:
            items = [*(other for other in self.items if other is not item), item]
            self.items = items[-_WARM:]
        return items[:-_WARM]
