"""The contenders that run without a Trainer: one process, and `torch.distributed.pipelining`."""

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from gpt import MICRO_BATCHES, STAGES, make_model, make_optimizer, next_token_loss


class OneProcess:
    """Plain PyTorch, accumulating the micro-batches that the pipelines see."""

    def __init__(self, size):
        self.model = make_model(size)
        self.optimizer = make_optimizer(self.model.parameters())

    def step(self, tokens, targets):
        self.optimizer.zero_grad()
        for micro_tokens, micro_targets in zip(tokens.chunk(MICRO_BATCHES), targets.chunk(MICRO_BATCHES), strict=True):
            (next_token_loss(self.model(micro_tokens), micro_targets) / MICRO_BATCHES).backward()
        self.optimizer.step()


class TorchPipeline:
    """torch's 1F1B on a hand-split model, interleaved when a stage holds several chunks."""

    def __init__(self, size, chunks, group):
        self.model = make_model(size)
        self.stage = group.rank()
        pieces = split_by_hand(self.model, STAGES * chunks)
        held = [
            PipelineStage(pieces[index], index, len(pieces), torch.device("cpu"), group=group)
            for index in range(self.stage, len(pieces), STAGES)
        ]
        if chunks == 1:
            self.schedule = Schedule1F1B(held[0], MICRO_BATCHES, loss_fn=next_token_loss)
        else:
            self.schedule = ScheduleInterleaved1F1B(held, MICRO_BATCHES, loss_fn=next_token_loss)
        self.optimizer = make_optimizer(nn.ModuleList(pieces[self.stage :: STAGES]).parameters())

    def step(self, tokens, targets):
        self.optimizer.zero_grad()
        inputs = (tokens,) if self.stage == 0 else ()
        self.schedule.step(*inputs, target=targets if self.stage == STAGES - 1 else None, return_outputs=False)
        self.optimizer.step()


def split_by_hand(model, count):
    """Deal the blocks out evenly, with the embedding before the first and the head after the last."""
    length = len(model.blocks) // count
    pieces = [list(model.blocks[index * length : (index + 1) * length]) for index in range(count)]
    pieces[0].insert(0, model.embedding)
    pieces[-1] += [model.norm, model.head]
    return [nn.Sequential(*layers) for layers in pieces]
