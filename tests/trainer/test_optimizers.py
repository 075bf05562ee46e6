"""Optimizers that couple parameters, or train more than the module's, give what the stock Trainer gives."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from transformers.optimization import Adafactor

from launching import launch
from lightning_pp.errors import PipelineError
from toy import on_ranks
from training import Stack, labelled
from whole_steps import Net, assert_as_stock, both, error_of, padded, run, sample_mean, token_mean

WINDOWS = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}


class Normalised(torch.optim.Optimizer):
    """Momentum on the gradient divided by its global norm."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        trained = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p in trained]).norm()
        for p in trained:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
            p.sub_(momentum.mul_(0.9).add_(p.grad / norm), alpha=self.param_groups[0]["lr"])
        return loss


class Polyak(torch.optim.SGD):
    """It reads the norm as a number, sets its rate from that and from the loss, and hands over to torch's step."""

    def step(self, closure=None):
        loss = closure()
        squares = sum(p.grad.square().sum().item() for p in self.param_groups[0]["params"] if p.grad is not None)
        self.param_groups[0]["lr"] = 0.1 * float(loss) / squares
        super().step()
        return loss


def trained_by(kind, is_tied=False):
    class Model(Net):
        def __init__(self):
            super().__init__(token_mean)
            if is_tied:
                self.blocks[3][0].weight = self.blocks[0][0].weight

        def configure_optimizers(self):
            return kind(self.parameters())

    return Model


@on_ranks((2, 1), (3, 1), in_turn=True)
@pytest.mark.parametrize(
    ("kind", "is_tied"), [(Normalised, False), (Normalised, True), (Polyak, False), (Adafactor, False)]
)
def test_an_optimizer_sees_all_gradients_and_the_step_keeps_its_overlap(layout, kind, is_tied):
    ours, stock = both(layout, trained_by(kind, is_tied))
    assert_as_stock(ours, stock)
    assert ours.rung < 4
    assert not ours.warnings


@pytest.mark.slow
@on_ranks((2, 1))
def test_a_coupling_optimizer_resumes_and_accumulates(layout):
    def resumed(ranks, strategy):
        first = run(layout.folder, trained_by(Normalised), padded(4), ranks, strategy, WINDOWS).module.trainer
        first.save_checkpoint(path := layout.folder / f"{strategy}{torch.distributed.get_rank() * bool(strategy)}.ckpt")
        return run(
            layout.folder, trained_by(Normalised), padded(4), ranks, strategy, {**WINDOWS, "max_epochs": 2}, resume=path
        )

    assert error_of(resumed(2, None), resumed(1, "auto")) < 1e-4


@on_ranks((2, 1))
def test_a_coupling_optimizer_under_a_loss_scaler(layout):
    def scaled(ranks, strategy):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
        plugin.autocast_context_manager = lambda: torch.autocast(
            "cpu", enabled=False
        )  # so that float32 can be compared
        return run(layout.folder, trained_by(Normalised), padded(), ranks, strategy, {"plugins": [plugin]})

    assert error_of(scaled(2, None), scaled(1, "auto")) < 1e-4


class WithLogAlpha(Net):
    def __init__(self, joins_at=0):
        super().__init__(sample_mean)
        self.log_alpha, self.joins_at = torch.zeros((), requires_grad=not joins_at), joins_at

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == self.joins_at:
            self.trainer.optimizers[0].add_param_group({"params": [self.log_alpha.requires_grad_()]})

    def training_step(self, batch, batch_idx):
        alpha = self.log_alpha.exp()
        return alpha * sample_mean(self, {**batch, "x": alpha * batch["x"]})


@on_ranks((1, 1), (2, 1), in_turn=True)
@pytest.mark.parametrize("joins_at", [0, 2])
@pytest.mark.parametrize("options", [{}, {"whole_batch": False, "micro_batches": 3}])
def test_a_trained_tensor_that_is_no_parameter(layout, joins_at, options):
    ours, stock = both(layout, lambda: WithLogAlpha(joins_at), padded(6), WINDOWS, **options)
    assert error_of(ours, stock) < 1e-4
    assert stock.module.log_alpha.abs() > 0.01
    torch.testing.assert_close(ours.module.log_alpha, stock.module.log_alpha)


def test_each_replica_trains_its_own_as_under_ddp():
    def trained(stages, strategy):
        def work(folder):
            ranks = 2 * stages
            options = {} if strategy else {"stages": stages}
            return run(folder, WithLogAlpha, padded(8), ranks, strategy, WINDOWS, **options).module.log_alpha.item()

        return launch(2 * stages, work)

    assert trained(2, None) == pytest.approx(2 * trained(1, "ddp"), rel=1e-4)


@on_ranks((1, 1), (2, 1))
def test_a_fused_kernels_own_clipping_is_refused_only_on_several_stages(layout):
    class Fused(torch.optim.SGD):
        __module__ = "apex.optimizers"

    class Model(Stack):
        def configure_optimizers(self):
            optimizer = Fused(self.parameters(), lr=0.05)
            optimizer.defaults["max_grad_norm"] = 1.0
            return optimizer

    if layout.stages == 1:
        assert layout.fit(Model, labelled()).trainer.global_step == 3
    else:
        with pytest.raises(PipelineError, match="`max_grad_norm` in Fused"):
            layout.fit(Model, labelled())
