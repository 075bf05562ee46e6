"""Decide which positions of a global batch each replica loads.

With D replicas and M micro-batches of b samples, slot j of micro-batch m on replica r is the position

    block        (m·D + r)·b + j
    strided      (m·b + j)·D + r
    contiguous   (r·M + m)·b + j

All three deal the batch out in turn, in runs of b, 1 and M·b positions.
"""

from dataclasses import dataclass

SPLITS = ("block", "strided", "contiguous")


@dataclass(frozen=True)
class Share:
    """Describes one replica's part of every global batch."""

    global_batch_size: int
    micro_batch_size: int
    split: str
    replicas: int = 1
    replica: int = 0
    pads: bool = False  # whether all replicas must get equally many samples

    def __post_init__(self) -> None:
        whole, size, replicas = self.global_batch_size, self.micro_batch_size, self.replicas
        unit = size * replicas
        if whole % unit == 0:
            return
        below = whole // unit * unit
        fix = f"`global_batch_size` to {f'{below} or ' if below else ''}{below + unit}"
        if whole % replicas == 0:
            own = whole // replicas
            smaller = next(other for other in range(min(size, own), 0, -1) if own % other == 0)
            larger = next((f" or {other}" for other in range(size, own + 1) if own % other == 0), "")
            fix += f", or `micro_batch_size` to {smaller}{larger}"
        among = f" for each of {replicas} replicas" if replicas > 1 else ""
        raise ValueError(f"A global batch of {whole} does not divide into micro-batches of {size}{among}. Set {fix}.")

    def repeats(self, samples: int) -> int:
        """Return how many samples are added as padding to a global batch of `samples`."""
        return -samples % self.replicas if self.pads else 0

    def positions(self, samples: int) -> list[int]:
        """Return this replica's positions in a global batch of `samples`. A short batch is a truncated full one."""
        runs = {"block": self.micro_batch_size, "strided": 1, "contiguous": self.global_batch_size // self.replicas}
        padded, longest = samples + self.repeats(samples), runs[self.split]
        positions: list[int] = []
        for start in range(0, padded, longest * self.replicas):
            run = min(longest, (padded - start) // self.replicas) if self.pads else longest
            first = start + self.replica * run
            positions += (position % samples for position in range(first, min(first + run, padded)))
        return positions
