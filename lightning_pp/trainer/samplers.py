"""Make a `DistributedSampler` that is built for DDP divide the data among the replicas, whose stages share a batch."""

import contextlib
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.patching import patched
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.errors import PipelineError


def built_for_replicas(trainer: Trainer, ranks: Ranks) -> contextlib.AbstractContextManager[None]:
    """Adapt the samplers that hooks such as `train_dataloader` build. One built elsewhere may mean all ranks."""
    stock = DistributedSampler.__init__

    def build(
        sampler: Any, dataset: Any, num_replicas: int | None = None, rank: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        # A subclass that has been given the numbers may have used them itself.
        is_for_all = type(sampler) is DistributedSampler and num_replicas in (None, ranks.size) and rank == ranks.rank
        if is_for_all or (num_replicas is None and rank is None):
            num_replicas, rank = ranks.replicas, ranks.replica
        stock(sampler, dataset, num_replicas, rank, *args, **kwargs)

    def around(name: str, hook: Callable[[], Any]) -> Any:
        if not name.endswith("_dataloader"):
            return hook()
        with patched([(DistributedSampler, "__init__", build)]):
            return hook()

    return lightning_internals.hooks_wrapped(trainer, around)


def check_loader(loader: object, replicas: int) -> None:
    for holder in (loader, getattr(loader, "batch_sampler", None)):
        sampler = getattr(holder, "sampler", None)
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas not in (1, replicas):
            raise PipelineError(
                f"The loader's DistributedSampler divides the data among {sampler.num_replicas} ranks, but there are "
                f"{replicas} replicas, so some samples would never be seen. Leave the sampler out, or build it with "
                "`**trainer.strategy.distributed_sampler_kwargs`."
            )
