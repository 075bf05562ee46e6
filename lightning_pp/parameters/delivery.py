"""Get tensors from the rank that has them to the ranks that need them, with as little sending as possible.

A lazy tensor's source is a few bytes: a place in a file, or the operators that initialise it. So the sender offers the
source, and all ranks read or build their own tensors at the same time. Values are sent only if there is no source, or a
rank does not see its file.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import TypeVar

from torch import Tensor

from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.transport import Transport
from lightning_pp.placeholders import paging, sources
from lightning_pp.placeholders.lazy import lazy_tensor, source_of, values_of
from lightning_pp.placeholders.sources import InFile, Source

Key = TypeVar("Key", bound=Hashable)


def deliver(
    tensors: Mapping[Key, Tensor], wanted: Collection[Key], sender: int, ranks: Ranks, transport: Transport
) -> Iterator[tuple[Key, Tensor]]:
    """Yield the `wanted` ones of the sender's tensors, lazily where possible. All ranks must run this to its end.

    Each rank names its own sender, and only a sender's `tensors` count. A sender must name itself.
    """
    own = tensors if ranks.rank == sender else {}
    offers = {key: (t.shape, t.dtype, sources.pack(_source_or_file(t))) for key, t in own.items()}
    offers = ranks.exchange(offers)[sender]
    found = {key: own[key] for key in wanted if key in own}
    for key, (shape, dtype, packed) in offers.items():
        if key in wanted and key not in found and (source := sources.unpack(packed)):
            found[key] = lazy_tensor(shape, dtype, source)
    missing = ranks.exchange((sender, {key for key in wanted if key not in found}))
    for key in offers:
        if receivers := [rank for rank, (named, keys) in enumerate(missing) if named == ranks.rank and key in keys]:
            values = values_of(own[key])
            for receiver in receivers:
                transport.send_object(values, receiver)
        elif key in missing[ranks.rank][1]:
            yield key, transport.receive_object(sender, on_host=True)
    yield from found.items()


def _source_or_file(tensor: Tensor) -> Source | None:
    return source_of(tensor) or (InFile.of(tensor) if tensor.nbytes >= paging.SMALLEST else None)
