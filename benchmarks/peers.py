"""The contenders that run without a Trainer: one process, DDP, FSDP2 and `torch.distributed.pipelining`."""

import contextlib
import itertools
from typing import NamedTuple

from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from gpt import make_optimizer
from harness import own_device
from works import STAGES

# torch's schedules, with the numbers of chunks on a stage to try
SCHEDULES = {
    "GPipe": (1,),
    "1F1B": (1,),
    "Interleaved1F1B": (2, 4),
    "InterleavedZeroBubble": (2, 4),
    "ZBVZeroBubble": (2,),
    "DualPipeV": (2,),
}
V_SHAPED = ("ZBVZeroBubble", "DualPipeV")


class Split(NamedTuple):
    schedule: str
    blocks: tuple[int, ...]  # in each chunk

    def __str__(self):
        return f"{self.schedule} {'+'.join(map(str, self.blocks))}"


def splits(work, by_hand):
    """With equal numbers of blocks, or with the work's hand-chosen ones."""
    blocks = len(work.parts(work.make_model())[1])
    for schedule, chunk_counts in SCHEDULES.items():
        for count in (STAGES * chunks for chunks in chunk_counts):
            if schedule != "DualPipeV" or work.micro_batches >= count:
                cuts = work.hand_cuts if by_hand else [(blocks // count,) * count]
                yield from (Split(schedule, cut) for cut in cuts if len(cut) == count)


class OneProcess:
    """Plain PyTorch, accumulating the micro-batches that the pipelines see."""

    def __init__(self, work):
        self.work, self.model = work, work.make_model().to(own_device())
        self.optimizer = make_optimizer(self.model.parameters())

    def step(self, inputs, targets):
        self.optimizer.zero_grad()
        count = self.work.micro_batches
        for micro_inputs, micro_targets in zip(inputs.chunk(count), targets.chunk(count), strict=True):
            (self.work.loss(self.model(micro_inputs), micro_targets) / count).backward()
        self.optimizer.step()


class DataParallel(OneProcess):
    """torch's DDP, each rank accumulating its half of the micro-batches."""

    def __init__(self, work, group):
        super().__init__(work)
        self.rank, self.wrapped = group.rank(), DistributedDataParallel(self.model, process_group=group)

    def step(self, inputs, targets):
        self.optimizer.zero_grad()
        count = self.work.micro_batches
        own = list(zip(inputs.chunk(count), targets.chunk(count), strict=True))[self.rank :: STAGES]
        for number, (micro_inputs, micro_targets) in enumerate(own, 1):
            with contextlib.nullcontext() if number == len(own) else self.wrapped.no_sync():
                (self.work.loss(self.wrapped(micro_inputs), micro_targets) / len(own)).backward()
        self.optimizer.step()


class FullySharded(OneProcess):
    """torch's FSDP2 with each block as a unit. A rank takes its half of the batch in one piece."""

    def __init__(self, work, group):
        super().__init__(work)
        self.rank, mesh = group.rank(), DeviceMesh.from_group(group, own_device().type)
        for module in (*work.parts(self.model)[1], self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = make_optimizer(self.model.parameters())

    def step(self, inputs, targets):
        self.optimizer.zero_grad()
        self.work.loss(self.model(inputs.chunk(STAGES)[self.rank]), targets.chunk(STAGES)[self.rank]).backward()
        self.optimizer.step()


class TorchPipeline:
    def __init__(self, work, split, group):
        self.model = work.make_model().to(own_device())
        before, blocks, after = work.parts(self.model)
        pieces = [blocks[a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(split.blocks)])]
        pieces[0], pieces[-1] = before + pieces[0], pieces[-1] + after
        rank, count = group.rank(), len(pieces)
        self.held = [rank, count - 1 - rank] if split.schedule in V_SHAPED else list(range(rank, count, STAGES))
        self.last = count - 1
        modules = [nn.Sequential(*pieces[index]) for index in self.held]
        stages = [
            pipelining.PipelineStage(module, index, count, own_device(), group=group)
            for index, module in zip(self.held, modules, strict=True)
        ]
        schedule = getattr(pipelining, f"Schedule{split.schedule}")
        self.schedule = schedule(stages if count > STAGES else stages[0], work.micro_batches, loss_fn=work.loss)
        self.optimizer = make_optimizer(nn.ModuleList(modules).parameters())

    def step(self, inputs, targets):
        self.optimizer.zero_grad()
        given = (inputs,) if 0 in self.held else ()
        self.schedule.step(*given, target=targets if self.last in self.held else None, return_outputs=False)
        self.optimizer.step()
