"""Refuse at start-up what the pipeline cannot do. Each error names the feature and a workaround."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_pp._compat import lightning_internals
from lightning_pp.errors import PipelineError
from lightning_pp.options.validation import Options
from lightning_pp.parameters.placement import Weights
from lightning_pp.placeholders.tensors import is_remote
from lightning_pp.sharding.recording import is_tensor_parallel, shardings_in, splits_of
from lightning_pp.trainer.optimization.optimizers import has_own_kernels
from lightning_pp.trainer.steps.lazy_layers import lazy_layers_of
from lightning_pp.utilities.trees import named_tensors


def check_launch(start_method: str) -> None:
    if lightning_internals.IS_INTERACTIVE and start_method != "fork":
        _refuse(f"`start_method={start_method!r}` in a notebook", "Use `PPAlignStrategy(start_method='fork')`.")


def check_need_of_whole_model(trainer: Trainer, weights: Weights, options: Options) -> None:
    is_apart = weights.is_large or bool(weights.splits)
    if is_apart and lazy_layers_of(weights.root):
        _refuse("lazy layers in a model that is never whole", "Give the layers their sizes.")
    for callback in trainer.callbacks if trainer.state.fn is TrainerFn.FITTING else ():  # type: ignore[attr-defined]
        if isinstance(callback, ModelPruning) and weights.copies:
            _refuse("ModelPruning with weight averaging", "Prune between two calls of `fit`.")
        if isinstance(callback, ModelPruning) and (is_apart or options.state_dict_type == "sharded"):
            _refuse(
                "ModelPruning of a model that is never whole, or saved sharded", "Prune between two calls of `fit`."
            )


def check_module(trainer: Trainer, module: LightningModule, is_taken_over: bool) -> None:
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        _refuse(f"the {trainer.strategy.root_device.type} accelerator", "Use `accelerator='cpu'` or 'cuda'.")
    if lightning_internals.is_compiled_whole(module):
        _refuse("`torch.compile` of the whole LightningModule", "Compile its blocks one by one.")
    _check_lazy_tensors(module)
    for name, tensor in named_tensors(module):
        if is_remote(tensor) and not is_taken_over:
            _refuse(
                f"`{name}`, which an earlier run left on another rank",
                "Use that run's Trainer, build the module anew, or pass a `ckpt_path`.",
            )
        if isinstance(tensor, DTensor):
            _refuse(
                f"`{name}`, which is a DTensor already",
                "Call `parallelize_module` and `fully_shard` in `configure_model`, with styles defined by then.",
            )


def _check_lazy_tensors(module: LightningModule) -> None:
    layers = lazy_layers_of(module)
    for name, tensor in named_tensors(module):
        if nn.parameter.is_lazy(tensor) and name.rpartition(".")[0] not in layers:
            _refuse(f"the lazy parameter `{name}` outside a lazy layer", "Give it its shape, or call the module once.")


def check_tensor_parallel_size(module: LightningModule, shards: int) -> None:
    sizes = {sharding.mesh.size() for _, sharding in shardings_in(module) if sharding.mesh is not None}
    if sizes != {shards} and (sizes or shards > 1):
        raise PipelineError(
            f"`tensor_parallel_size` is {shards}, but the module is not parallelised for that. Call "
            "`parallelize_module` with `self.device_mesh['tensor_parallel']` in `configure_model` of a new module."
        )


def check_tensor_parallelism(trainer: Trainer, module: LightningModule, shards: int, is_taken_over: bool) -> None:
    check_tensor_parallel_size(module, shards)
    tensors = dict(named_tensors(module))
    for name, split in splits_of(module).items():
        if tensors[name].shape != split.shape and not is_taken_over:
            _refuse(f"`{name}`, of which an earlier run left a shard", "Use that run's Trainer, or pass a `ckpt_path`.")
    steps = filter(None, (getattr(module, f"{kind}_step") for kind in ("training", "validation", "test", "predict")))
    if shards > 1 and any(is_param_in_hook_signature(step, "dataloader_iter", explicit=True) for step in steps):
        _refuse("`dataloader_iter` with tensor parallelism", "Let the step take a batch.")
    for callback in trainer.callbacks if is_tensor_parallel(module) else ():  # type: ignore[attr-defined]
        if isinstance(callback, (WeightAveraging, StochasticWeightAveraging)):
            _refuse(f"{type(callback).__name__} with tensor parallelism", "Average the saved checkpoints.")


def check_optimization(module: LightningModule, optimizers: list[Optimizer], options: Options, stages: int) -> None:
    is_manual = not module.automatic_optimization
    takes_iterator = is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True)
    if options.bitwise and (is_manual or takes_iterator):
        _refuse("`bitwise=True` with manual optimization or `dataloader_iter`", "Leave `bitwise` out.")
    if options.digest and is_manual:
        _refuse("`digest` with manual optimization", "Leave `digest` out.")
    for optimizer in optimizers:
        if is_manual and has_own_kernels(optimizer):
            _refuse(
                f"{type(optimizer).__name__} with manual optimization, since its kernels go round torch's dispatcher",
                "Use an optimizer of `torch.optim`, with `fused=True` for speed.",
            )
        if stages > 1 and has_own_kernels(optimizer) and optimizer.defaults.get("max_grad_norm"):
            _refuse(
                f"`max_grad_norm` in {type(optimizer).__name__}, whose kernels would see only one stage's gradients",
                "Set it to 0, and give the Trainer a `gradient_clip_val`.",
            )
        if hasattr(optimizer, "consolidate_state_dict"):
            _refuse(type(optimizer).__name__, "Use a plain optimizer, with `PPAlignStrategy(shard_optimizer=True)`.")


def _refuse(what: str, way_round: str) -> None:
    raise PipelineError(f"`PPAlignStrategy` does not support {what}. {way_round}")
