"""Every habit gives the weights, logged values and order of hooks that it gives under DDP with as many replicas."""

import functools
import inspect
import os
import re
import traceback
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.core import hooks
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only

from habits import HABITS, REFUSED, Net, data
from launching import launch
from lightning_pp import PPAlignStrategy
from lightning_pp.errors import PipelineError
from toy import Notebook
from training import make_trainer, seeded

MANUAL = Path(__file__).parents[2] / "docs" / "compatibility.md"
EVERYWHERE = "TEST_ALL_LAYOUTS" in os.environ  # it takes minutes
CASES = [
    (stages, replicas, name)
    for stages, replicas in [(2, 1), (2, 2), *[(1, 1), (3, 1), (1, 2)] * EVERYWHERE]
    for name, habit in HABITS.items()
    if EVERYWHERE or habit.with_replicas == (replicas > 1)
]
REORDERED = [
    "training_step",
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    "backward",
    "on_after_backward",
]
MODULE_HOOKS = [
    *(name for name in (*vars(hooks.ModelHooks), *vars(hooks.DataHooks)) if name.startswith("on_")),
    *("on_save_checkpoint", "on_load_checkpoint"),
    *("prepare_data", "setup", "teardown", "transfer_batch_to_device", "configure_optimizers", "optimizer_step"),
    *("configure_gradient_clipping", "lr_scheduler_step"),
]


class Listener(L.Callback):
    def __init__(self, calls):
        for name, _ in inspect.getmembers(L.Callback, inspect.isfunction):
            if name.startswith("on_") and name not in REORDERED:
                setattr(self, name, lambda trainer, *_, name=name, **__: calls.append((name, trainer.global_step)))


class User:
    """Makes the modules and Trainers of one habit, and keeps an eye on them."""

    def __init__(self, stages, replicas, folder, shares_data=False):
        self._shares_data = shares_data
        self.stages, self.replicas, self.folder = stages, replicas, folder
        self._modules, self._trainers = [], []
        self.calls = []

    @property
    def module(self):
        return self._modules[-1]

    def build(self, make_module, names=None):
        module, calls = seeded(make_module), self.calls

        def heard(name):
            method = getattr(type(module), name)
            return functools.wraps(method)(lambda *args, **kwargs: calls.append(name) or method(*args, **kwargs))

        names = names or [name for name in MODULE_HOOKS if name not in REORDERED]
        module.__class__ = type(type(module).__name__, (type(module),), {name: heard(name) for name in names})
        self._modules.append(module)
        return module

    def trainer(self, options=None, **flags):
        if self.stages:
            strategy = PPAlignStrategy(stages=self.stages, timeout=40, **{"micro_batches": 2, **(options or {})})
        else:
            strategy = DDPStrategy()
        flags["callbacks"] = [Listener(self.calls), *flags.get("callbacks", ())]
        flags = {
            "enable_checkpointing": any(isinstance(c, L.pytorch.callbacks.Checkpoint) for c in flags["callbacks"]),
            "use_distributed_sampler": self.replicas > 1
            and not self._shares_data,  # DDP's shuffles for one replica too
            **{"max_epochs": 2, "log_every_n_steps": 1, "logger": Notebook(), **flags},
        }
        self._trainers.append(make_trainer((self.stages or 1) * self.replicas, self.folder, strategy=strategy, **flags))
        return self._trainers[-1]

    def seen(self):
        def without_ours(values):
            return {name: value for name, value in values.items() if name != "train_loss"}

        return {
            "weights": [module.state_dict() for module in self._modules],
            "metrics": [without_ours(trainer.callback_metrics) for trainer in self._trainers],
            "logged": [without_ours(vars(trainer.logger).get("series", {})) for trainer in self._trainers],
            "hooks": self.calls,
        }


@functools.cache
def outcomes(names, stages, replicas):
    """For each habit, what each rank saw. With no stages the strategy is DDP."""

    def work(folder):
        results = {}
        for number, name in enumerate(names):
            rank_zero_only.rank = int(os.environ["RANK"])
            user = User(stages, replicas, folder / str(number), HABITS[name].ddp_is_wrong)
            try:
                results[name] = {"returned": HABITS[name].run(user), **user.seen()}
            except Exception:
                results[name] = traceback.format_exc()
        return results

    by_rank = launch((stages or 1) * replicas, work, seconds=280)
    return {name: [results[name] for results in by_rank] for name in names}


def assert_alike(got, want, where):
    if isinstance(want, dict):
        assert got.keys() == want.keys(), where
        for key in want:
            assert_alike(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, (list, tuple)):
        assert (type(got), len(got)) == (type(want), len(want)), f"{where}: {got} != {want}"
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_alike(*pair, f"{where}[{index}]")
    elif isinstance(want, (torch.Tensor, float)):
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6, msg=lambda text: f"{where}: {text}")
    else:
        assert got == want, where


@pytest.mark.parametrize(("stages", "replicas", "name"), CASES)
def test_a_habit_works_as_under_ddp(request, stages, replicas, name):
    def reference(case):
        return 1 if HABITS[case["name"]].ddp_is_wrong else case["replicas"]

    selected = [item.callspec.params for item in request.session.items if item.function is request.function]
    devices = reference(request.node.callspec.params)
    stock = outcomes(tuple({case["name"]: 0 for case in selected if reference(case) == devices}), 0, devices)[name]
    alike = tuple(case["name"] for case in selected if (case["stages"], case["replicas"]) == (stages, replicas))
    ours = outcomes(alike, stages, replicas)[name]
    for outcome in (*stock, *ours):
        if isinstance(outcome, str):
            pytest.fail(outcome, pytrace=False)
    for rank, outcome in enumerate(ours):
        expected = stock[rank % devices]
        if rank >= devices:
            outcome, expected = without_rank_zeros(outcome), without_rank_zeros(expected)
        assert_alike(outcome, expected, f"rank {rank}")


def without_rank_zeros(outcome):
    return {**outcome, "logged": None, "hooks": [call for call in outcome["hooks"] if call != "prepare_data"]}


def test_what_cannot_work_is_refused_before_the_first_batch():
    def work(folder):
        for pattern, run in REFUSED.values():
            user = User(2, 1, folder)
            with pytest.raises(PipelineError, match=rf"`PPAlignStrategy` does not support .*{pattern}.*\. \w+"):
                run(user)
            assert ("on_fit_start", 0) not in user.calls

    launch(2, work)


def table(heading):
    section = MANUAL.read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in section.splitlines() if row.startswith("|")][2:]


def test_the_manual_lists_just_these_habits():
    assert [row[0] for row in table("What works")] == list(HABITS)
    assert [row[0] for row in table("What is refused")] == list(REFUSED)


def test_the_manual_has_the_order_of_the_hooks_round_a_step():
    names = [*REORDERED, "on_train_batch_start", "optimizer_step", "on_before_optimizer_step"]
    names += ["configure_gradient_clipping", "on_train_batch_end"]

    def order(stages):
        def work(folder):
            user = User(stages, 1, folder)
            user.trainer(max_steps=2, limit_val_batches=0).fit(user.build(Net, names), data())
            calls = [call for call in user.calls if isinstance(call, str)]
            calls = calls[calls.index("on_train_batch_end") + 1 :]  # the first batch has trial runs
            return list(dict.fromkeys(calls))

        return launch(stages or 1, work)

    columns = list(zip(*table("The order of hooks"), strict=True))
    stock, ours = ([name for cell in column for name in re.findall(r"^`(\w+)`", cell)] for column in columns[1:3])
    assert order(0) == [stock]
    assert order(2) == [ours, [name for name in ours if name != "backward"]]
