"""The limit on how many updates may come between a worker's fetch and its push."""


class Leases:
    """The server keeps the limit by waiting, so it drops no gradient.

    It never does anything after which the workers that hold params could not all be served in time, oldest first.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._version = 0
        self._held: dict[int, int] = {}  # the version that each worker fetched, oldest first

    def can_lend(self) -> bool:
        return len(self._held) <= self._limit

    def lend(self, worker: int) -> None:
        self._held[worker] = self._version

    def due(self) -> list[int]:
        """The workers whose gradient may be applied next."""
        for ahead, fetched in enumerate(self._held.values()):
            if self._version + ahead == fetched + self._limit:  # nobody younger may go before this one
                return list(self._held)[: ahead + 1]
        return list(self._held)

    def age(self, worker: int) -> int:
        return self._version - self._held[worker]

    def settle(self, worker: int) -> None:
        del self._held[worker]
        self._version += 1
