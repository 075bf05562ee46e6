"""`fully_shard` gives what it gives under Lightning's ModelParallelStrategy."""

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from launching import launch
from lightning_pp.errors import PipelineError
from llamas import fit
from toy import on_ranks
from training import WIDTH, Stack, labelled


class Attending(nn.Module):
    """`MultiheadAttention` reads its child's weight without calling it."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def forward(self, hidden):
        return hidden + self.attention(*[hidden[:, None]] * 3)[0][:, 0]


class Mixed(Stack):
    def __init__(self):
        super().__init__(block=Attending)

    def configure_model(self):
        mesh, policy = self.device_mesh["data_parallel"], MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for at, block in enumerate(self.blocks):
            self.blocks[at] = fully_shard(checkpoint_wrapper(block), mesh=mesh, mp_policy=policy)
        fully_shard(self.head, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32))
        assert isinstance(self.head, FSDPModule)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_policy_computes_in_its_type_and_keeps_float32_weights(micro_batches):
    def stock(folder):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        module, _ = fit(2, folder, Mixed, labelled(4), {"strategy": strategy}, stages=1)
        return {name: tensor.full_tensor() for name, tensor in module.state_dict().items()}

    def ours(folder):
        module, _ = fit(4, folder, Mixed, labelled(4), stages=2, micro_batches=micro_batches, whole_batch=False)
        return module.state_dict()

    # In one piece a batch has the same roundings, so float32 arithmetic would be caught.
    tolerance = {"rtol": 1e-5, "atol": 1e-6} if micro_batches == 1 else {"rtol": 0, "atol": 1e-3}
    torch.testing.assert_close(launch(4, ours)[0], launch(2, stock)[0], **tolerance)


@on_ranks((1, 2))
def test_another_divide_factor_is_refused(layout):
    class Dividing(Stack):
        def configure_model(self):
            fully_shard(self.head, mesh=self.device_mesh["data_parallel"]).set_gradient_divide_factor(1.0)

    with pytest.raises(PipelineError, match="set_gradient_divide_factor"):
        fit(2, layout.folder, Dividing, labelled(2), stages=1)
