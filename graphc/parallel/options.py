"""How the ranks exchange what they have learned."""

from dataclasses import dataclass

from graphc.errors import GraphcError
from graphc.parallel import compression
from graphc.validation import require_count, require_flag, require_fraction, require_positive

MODES = ("sync", "async")


@dataclass(frozen=True)
class Exchange:
    """The arguments of `gx.parallel.compile` that `gx.compile` lacks, other than those about the data."""

    mode: str = "sync"
    compress: str | None = None
    density: float = 0.1
    every: int = 1
    staleness: int | None = None
    cuda_aware: bool = False

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise GraphcError(f"the parallel mode must be {' or '.join(MODES)}, but got {self.mode!r:.60}")
        if self.compress not in (None, *compression.NAMES):
            raise GraphcError(f"`compress` must be {' or '.join(compression.NAMES)}, but got {self.compress!r:.60}")
        require_positive(density=self.density)
        require_fraction(density=self.density)
        require_count(every=self.every)
        require_flag(cuda_aware=self.cuda_aware)
        if self.cuda_aware and (self.mode, self.compress, self.every) != ("sync", None, 1):
            raise GraphcError("`cuda_aware` is for the sync mode without `compress` or `every`, which work on the host")
        if self.staleness is not None:
            require_count(0, staleness=self.staleness)
            if self.mode != "async":
                raise GraphcError("`staleness` is for the async mode: a synchronous gradient is never stale")

    def place(self, rank: int, ranks: int) -> tuple[int, int]:
        """Which shard a rank takes, and how many there are. A server builds its graph as the first worker does."""
        if self.mode == "sync":
            return rank, ranks
        if ranks < 2:
            raise GraphcError("the async mode needs a server and a worker: start 2 or more ranks, as with mpiexec -n 3")
        return max(rank - 1, 0), ranks - 1
