"""The private names of torch and Lightning that we use. A failure here points at the one that an upgrade changed."""

import ast
import contextlib
import inspect
from pathlib import Path

import lightning as L
import torch
import torch.utils.checkpoint
import torchmetrics
from torch import nn

import lightning_pp
from lightning_pp import torch_private
from lightning_pp.plugin import private

PACKAGE = Path(lightning_pp.__file__).parent
NAMED_TUPLE = {"_replace", "_fields"}


def test_private_names_stand_in_modules_of_their_own():
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.rglob("*private.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        used = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.attr for node in used if isinstance(node.value, ast.Name) and node.value.id == "self"}
        names = {node.attr for node in used if node.attr not in own}
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                names.update(node.module.split("."), (alias.name for alias in node.names))
        found = {
            name
            for name in names - NAMED_TUPLE - {"_getframe", "_current_frames", "_exit"}
            if name[0] == "_" and name[1] != "_"
        }
        assert not found, path


def test_imports_point_one_way():
    allowed = {"schedule": [], "batchnorm": [], "partition": ["schedule", "batchnorm"]}
    allowed["data"] = ["partition"]
    allowed["runtime"] = ["partition", *allowed["partition"]]
    for package, others in allowed.items():
        for path in (PACKAGE / package).glob("*.py"):
            imports = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, (ast.Import, ast.ImportFrom))]
            modules = [(getattr(node, "module", None) or node.names[0].name).split(".") for node in imports]
            ours = {parts[1] for parts in modules if parts[0] == "lightning_pp" and len(parts) > 2}
            assert ours <= {package, *others}, path
            assert not {parts[0] for parts in modules} & {"schedule": {"lightning", "torch"}, "data": set()}.get(
                package, {"lightning"}
            )


def test_tensors_tell_their_version_base_and_storage():
    base = torch.zeros(4)
    view, before = base[1:], torch_private.version_of(base)
    view.add_(1)
    assert torch_private.version_of(base) > before
    assert torch_private.base_of(view) is base
    assert torch_private.storage_of(base.data) == torch_private.storage_of(view) != torch_private.storage_of(base + 0)
    assert torch_private.written_arguments(torch.ops.aten.add_.Tensor, ("self", "other"), {}) == ["self"]


def test_functions_and_checkpoints_can_be_intercepted():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            return 2 * tensor

    alias, seen = Double.apply, []

    def around(inputs):
        seen.append("checkpoint")
        return contextlib.nullcontext(True)

    with (
        torch_private.intercept_functions(lambda name, *_: seen.append(name)),
        torch_private.intercept_checkpoints(around),
    ):
        alias(torch.ones(1))
        torch.utils.checkpoint.checkpoint(torch.sin, torch.ones(1), use_reentrant=False)
    assert seen == ["Double", "checkpoint"]
    assert alias(torch.ones(1)) == 2


def test_modules_keep_their_parts_and_compiled_calls_where_we_look():
    names = {torch_private.BUFFERS, torch_private.PARAMETERS, torch_private.SUBMODULES}
    assert names <= torch_private.MODULE_INTERNALS
    plain, in_place = nn.Linear(1, 1), nn.Linear(1, 1)
    in_place.compile(backend="eager")
    modules = plain, in_place, torch.compile(plain, backend="eager")
    assert [torch_private.is_compiled(module) for module in modules] == [False, True, True]


def test_lightnings_loop_has_the_seams_that_we_use():
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    assert type(loop) is private.AutomaticOptimization
    assert list(inspect.signature(loop._make_closure).parameters) == ["kwargs", "optimizer", "batch_idx"]
    assert list(inspect.signature(loop._make_zero_grad_fn).parameters) == ["batch_idx", "optimizer"]
    assert vars(trainer._accelerator_connector)["use_distributed_sampler"]
    assert vars(trainer.validate_loop)["inference_mode"]
    assert {"_forward_cache", "_to_sync"} <= vars(torchmetrics.MeanMetric()).keys()


def test_lightning_has_the_signal_handlers_that_we_shadow():
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    assert all(callable(getattr(owner, name)) for owner, name, _ in private.signals_redirected(trainer, print))
