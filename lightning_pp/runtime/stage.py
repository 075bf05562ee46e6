"""Hold what one rank needs for a whole run: its share of the weights, its connections, and the means to run a step."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

from torch import nn
from torch.optim import Optimizer

from lightning_pp._compat.patching import patched
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.transport import Transport
from lightning_pp.lockstep.session import Lockstep
from lightning_pp.parameters.fetching import WeightFetcher
from lightning_pp.parameters.placement import Weights
from lightning_pp.parameters.shards_in_hooks import ShardsInHooks
from lightning_pp.parameters.shares import Shares
from lightning_pp.parameters.updates import Updates
from lightning_pp.replay.intercept import Interceptor
from lightning_pp.replay.plan import Request
from lightning_pp.runtime.batch_norms import BatchNorms
from lightning_pp.runtime.gradients import Gradients
from lightning_pp.sharding import calls
from lightning_pp.utilities.rng_state import RngState


class Stage:
    """All ranks must construct their stage together, since its parts create process groups."""

    def __init__(
        self, root: nn.Module, ranks: Ranks, request: Request, optimizers: Callable[[], Sequence[Optimizer]]
    ) -> None:
        self.root, self.ranks, self.request, self.optimizers = root, ranks, request, optimizers
        self.interceptor, self.rng, self.transport = Interceptor(root), RngState(ranks.device), Transport(ranks)
        self.weights = Weights(root, ranks, self.transport)
        self.fetcher = WeightFetcher(self.weights, ranks, self.transport, request)
        self.shards_in_hooks = ShardsInHooks(self.weights)
        self.lockstep = Lockstep(ranks, self.weights, self.rng)
        self.shares = Shares(ranks, request.shards_optimizer)
        self.updates = Updates(root, self.shares, request.has_masters)
        self.gradients = Gradients(ranks, self.weights, self.shares, self.lockstep, optimizers)
        self.batch_norms = BatchNorms(root, ranks)
        self.is_planning = False

    @contextlib.contextmanager
    def planning(self, needs_weights: bool, substituted: Collection[str]) -> Iterator[list[str]]:
        """Let this rank run the whole model while the others wait. Yield the list of `BatchNorms.alone`."""
        fetched = (
            self.fetcher.for_planning(self.optimizers(), substituted) if needs_weights else contextlib.nullcontext()
        )
        with patched([(self, "is_planning", True)]), fetched, calls.alone(), self.batch_norms.alone() as called:
            yield called
