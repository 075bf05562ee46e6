"""Train a small model in each of the ways that the strategy communicates, and compare with one device."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_pp.errors import PipelineError
from lightning_pp.schedule.generators import GENERATORS
from lightning_pp.strategy import PPAlignStrategy, standing_of

TOLERANCE = 1e-3  # for the weights' updates
# Bytes in one sample, and so in the smallest message. NCCL's buffers hold 4 MiB, and a send that fits does not wait.
SAMPLE_BYTES = {"cuda": 5 * 2**20, "cpu": 2**16}
_WIDTH, _SAMPLES, _STEPS, _MOST_STAGES = 16, 4, 2, 8


class Cluster(NamedTuple):
    devices: list[torch.device]  # of this node's ranks
    nodes: int
    rank: int
    backend: str | None
    folder: Path  # only rank 0's is written to

    @property
    def size(self) -> int:
        return len(self.devices) * self.nodes

    @property
    def device(self) -> torch.device:
        return self.devices[self.rank % len(self.devices)]


class Case(NamedTuple):
    name: str
    stages: int
    options: dict[str, Any]
    has_batch_norm: bool = False
    resumes: bool = False


class _Block(nn.Module):
    """A block scales a long sequence by a function of its mean, so messages are large and the arithmetic is small."""

    def __init__(self, has_batch_norm: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.norm = nn.BatchNorm1d(_WIDTH) if has_batch_norm else nn.Identity()

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden * (1 + self.norm(self.linear(hidden.mean(1))).tanh() / 4)[:, None]


class _Model(LightningModule):
    def __init__(self, case: Case) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(_Block(case.has_batch_norm) for _ in range(2 * case.stages))

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        hidden = batch[:, None].expand(-1, SAMPLE_BYTES[batch.device.type] // batch[0].nbytes, -1)
        for block in self.blocks:
            hidden = block(hidden)
        return (hidden.mean(1) - 1).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def cases(ranks: int) -> Iterator[Case]:
    stages = max((count for count in range(2, _MOST_STAGES + 1) if ranks % count == 0), default=ranks)
    fewer = max((count for count in range(1, stages) if stages % count == 0), default=1)
    yield from (Case(schedule, stages, {"schedule": schedule}) for schedule in GENERATORS)
    yield Case("lockstep", stages, {"micro_batches": 1})
    yield Case("replicas", fewer, {})
    yield Case("batch norm", fewer, {"micro_batches": 1}, has_batch_norm=True)
    yield Case("checkpoint", stages, {}, resumes=True)


def error_of(case: Case, cluster: Cluster) -> float:
    """Return the largest relative error of any rank's update, against one device's. All ranks must call this."""
    replicas = cluster.size // case.stages
    # Replicas take two sets of samples in turn, so that one device can repeat any even number of them.
    sets = torch.randn(_STEPS, 2 - replicas % 2, _SAMPLES, _WIDTH, generator=torch.Generator().manual_seed(1))
    loader = DataLoader(list(sets[:, cluster.rank % replicas % sets.shape[1]]), batch_size=None)  # type: ignore[arg-type, var-annotated]
    model, checkpoint = _Model(case), cluster.folder / "check.ckpt"
    start, trainer = _weights(model), _trainer(case, cluster, epochs=1)
    trainer.fit(model, loader)
    standing = standing_of(cast(PPAlignStrategy, trainer.strategy), "training_step")
    if standing.compiled is None and case.options.get("micro_batches") != 1:
        raise PipelineError(f"The step ran in lockstep, so its schedule was not tested. {standing.verdict}")
    if case.resumes:
        trainer.save_checkpoint(checkpoint)
        model, trainer = _Model(case), _trainer(case, cluster, epochs=2)
        trainer.fit(model, loader, ckpt_path=checkpoint)

    reference = _Model(case).to(cluster.device)
    optimizer = reference.configure_optimizers()
    for batch in list(sets.flatten(1, 2).to(cluster.device)) * (1 + case.resumes):
        optimizer.zero_grad()
        reference.training_step(batch, 0).backward()
        optimizer.step()
    expected = _weights(reference)
    error = ((_weights(model) - expected).norm() / (expected - start).norm()).nan_to_num(math.inf).to(cluster.device)
    torch.distributed.all_reduce(error, torch.distributed.ReduceOp.MAX)
    return error.item()


def _trainer(case: Case, cluster: Cluster, epochs: int) -> Trainer:
    options = {"stages": case.stages, "micro_batches": _SAMPLES, **case.options}
    strategy = PPAlignStrategy(**options, parallel_devices=cluster.devices, process_group_backend=cluster.backend)
    quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(
        strategy=strategy,
        accelerator=cluster.device.type,
        devices=len(set(cluster.devices)) if cluster.device.type == "cuda" else len(cluster.devices),
        num_nodes=cluster.nodes,
        max_epochs=epochs,
        sync_batchnorm=case.has_batch_norm,
        use_distributed_sampler=False,
        default_root_dir=cluster.folder,
        **quiet,
    )


def _weights(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
