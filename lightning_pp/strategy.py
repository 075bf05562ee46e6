"""`PPAlignStrategy` implements Lightning's strategy hooks, and hands each to the part that does the work."""

import contextlib
import copy
import dataclasses
import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_pp._compat import lightning_internals, old_package, rnn
from lightning_pp._compat.patching import patched
from lightning_pp.checkpoint import files, hugging_face, save_and_load
from lightning_pp.distributed import devices, network
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.world import count_replicas
from lightning_pp.errors import PipelineError, UncuttableError
from lightning_pp.options import parsing
from lightning_pp.options.validation import Options, loss_factors
from lightning_pp.placeholders import construction
from lightning_pp.planning.by_weights import least_memory
from lightning_pp.replay.plan import Plan
from lightning_pp.runtime.stage import Stage
from lightning_pp.runtime.standing import Standing
from lightning_pp.schedule.machines import MACHINES
from lightning_pp.trainer import readiness, refusals, samplers
from lightning_pp.trainer.batch_norms import batch_norm_converted
from lightning_pp.trainer.callbacks import callbacks_adapted
from lightning_pp.trainer.coordination.collectives import Collectives
from lightning_pp.trainer.coordination.counting import Counting
from lightning_pp.trainer.coordination.data_fetchers import AgreeingFetcher, AgreeingIteratorFetcher
from lightning_pp.trainer.coordination.supervision import Supervisor
from lightning_pp.trainer.device_mesh import mesh_offered, sharding_in_force
from lightning_pp.trainer.reporting.logs import MERGED
from lightning_pp.trainer.run import Run
from lightning_pp.trainer.steps.lazy_layers import lazy_layers_of


class PPAlignStrategy(DDPStrategy):
    """Pipeline parallelism for an unchanged LightningModule, with data-parallel replicas.

    Args:
        stages: The number of stages, by default as many as the ranks allow. With fewer, they form several replicas.
        micro_batches: How many pieces a batch is split into. The default is 8, or twice the stages if that is more.
        micro_batch_size: The number of samples in a micro-batch. Give this or ``micro_batches``.
        evaluation_micro_batches: How many pieces a validation, test or prediction batch is split into. By default it is
            split as in training, where that gives the whole batch's results.
        whole_batch: Whether a step gives its whole batch's loss, logs and side effects. With ``False`` each
            micro-batch is a batch of its own, as under gradient accumulation.
        overlap_accumulation: Whether the batches of one ``accumulate_grad_batches`` window are the micro-batches. Their
            steps then run ahead of their hooks.
        schedule: ``"gpipe"``, ``"1f1b"``, ``"interleaved"``, ``"zero_bubble"``, ``"zero_bubble_v"``,
            ``"v_half"``, or ``"auto"`` for the fastest in a simulation that fits in memory.
        chunks: The number of pieces of the model on each stage.
        cuts: The paths of the modules at which chunks begin. By default the chunks are balanced by cost.
        backward_loss: The name of the loss to train on, or a factor for each of several names.
        log_micro_batch_losses: Whether the loggers get the loss of each micro-batch.
        delay_loss_scaling: Whether to divide the gradients once, before the optimizer's step, instead of each loss.
        bitwise: Whether losses and weights are to have the same bits in every layout, given the same micro-batches.
        digest: ``"losses"`` to log a hash of each step's losses, ``"all"`` for its gradients and weights too.
        recompute: Whether chunks keep only their inputs, and run again for the backward; or a list of those that do.
        memory_limit: What the plan may use on a stage, in bytes or as in ``"20GB"``. By default the device's memory.
        shard_optimizer: Whether the replicas share out the optimizer's state, and each updates its own share.
        master_weights: Whether 16-bit weights get float32 gradients, and float32 copies for the optimizer to update.
        tensor_parallel_size: The number of ranks over which ``configure_model`` may divide each stage's layers.
        split_batch: A function from ``(batch, count)`` to micro-batches, for batches that cannot be split unaided.
        state_dict_type: ``"full"`` for one file in DDP's format, ``"sharded"`` for a folder that all stages write to.
        reassemble: Whether every rank gets the whole model when the Trainer returns.
        timeline: Whether to measure the logged steps, and show when each stage worked on what.
        timeout: How long a rank waits for another: seconds, a timedelta, or as in ``"10min"``.
        process_group_backend: By default ``"nccl"`` on GPUs and ``"gloo"`` on CPUs.
        start_method: How the ranks are started, as in ``DDPStrategy``.

    """

    strategy_name = "pp_align"
    _counting: Counting | None = None  # the base class asks for the rank while it is being built

    def __init__(
        self,
        *,
        stages: int | None = None,
        micro_batches: int | None = None,
        micro_batch_size: int | None = None,
        evaluation_micro_batches: int | None = None,
        whole_batch: bool = True,
        overlap_accumulation: bool = False,
        schedule: str = "auto",
        chunks: int | None = None,
        cuts: list[str] | None = None,
        backward_loss: str | dict[str, float] = "loss",
        log_micro_batch_losses: bool = False,
        delay_loss_scaling: bool = True,
        bitwise: bool = False,
        digest: str | None = None,
        recompute: bool | list[int] = False,
        memory_limit: int | float | str | None = None,
        shard_optimizer: bool = False,
        master_weights: bool = False,
        tensor_parallel_size: int = 1,
        split_batch: Callable[[Any, int], Any] | None = None,
        state_dict_type: str = "full",
        reassemble: bool = True,
        timeline: bool = False,
        timeout: int | float | str | timedelta | None = 1800,
        process_group_backend: str | None = None,
        start_method: str = "popen",
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        # These are copies, since a run patches the plugins.
        self._arguments = {k: copy.copy(v) for k, v in locals().items() if k not in ("self", "__class__")}
        self._patience = None if timeout is None else parsing.as_duration("timeout", timeout)
        self._launch = parsing.one_of("start_method", start_method, ["popen", "spawn", "fork", "forkserver"])
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=self._patience,
            start_method=self._launch,  # type: ignore[arg-type]
        )
        self._options = Options.among(locals())
        if not reassemble and self._launch != "popen":
            raise ValueError(
                f"With `start_method={start_method!r}` the whole model goes back to the parent process. Leave "
                "`reassemble` on."
            )
        self.backward_loss = backward_loss
        self._ranks: Ranks | None = None
        self._run: Run | None = None  # outlives the run, for checkpoints that are saved after it
        self._adjustments = contextlib.ExitStack()  # undoes our changes to the Trainer and the module at teardown
        self._supervisor: Supervisor | None = None
        self._memory = math.inf  # bytes that a stage may use
        self._syncs_backward = True
        self._left_spread: tuple[Any, Plan] | None = None  # a module that the last run left sharded, and its plan
        self._attributes = {*vars(self), "_attributes", "_counting"}  # all others are a subclass's

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as a new strategy with the same arguments, unless a Trainer has yet to start with this one."""
        if self.launcher is not None and self._ranks is None:
            return super().__reduce_ex__(protocol)
        arguments = {**self._arguments, "backward_loss": self.backward_loss}
        others = {name: value for name, value in vars(self).items() if name not in self._attributes}
        return object.__new__, (old_package.original_of(type(self)),), (arguments, others)

    @override
    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            return super().__setstate__(state)
        PPAlignStrategy.__init__(self, **state[0])
        vars(self).update(state[1])

    @property
    def backward_loss(self) -> str | dict[str, float]:
        """The loss to train on. You may change it between batches, in the same way on every rank."""
        return self._backward_loss

    @backward_loss.setter
    def backward_loss(self, value: str | dict[str, float]) -> None:
        loss_factors(value)
        self._backward_loss = value

    @property
    def takes_empty_batches(self) -> bool:
        """Whether a replica may get an empty batch, so that a data module need not pad the last one."""
        return self.lightning_module is None or self.lightning_module.automatic_optimization

    @property
    @override
    def global_rank(self) -> int:
        """Return the replica's index inside a step, and the process's rank elsewhere."""
        in_step = self._counting is not None and self._counting.in_step
        return self._replica if in_step else super().global_rank

    @property
    @override
    def world_size(self) -> int:
        """Return the number of replicas inside a step, and the number of processes elsewhere."""
        if self._counting is not None and self._counting.in_step:
            return self._replicas
        if self._counting is not None:
            self._counting.on_world_size(sys._getframe(1))
        return super().world_size

    def gradient_norm(self) -> Tensor:
        """Return the 2-norm of the whole model's gradient. Call it on every rank, as in `on_before_optimizer_step`."""
        assert self.lightning_module is not None
        return self._current.stage.gradients.norm(self.lightning_module.parameters())

    def save_pretrained(self, model: nn.Module, folder: str | os.PathLike[str]) -> None:
        """Export a Hugging Face model or its PEFT adapters, wherever the weights are. Call it on every rank."""
        with self._current.stage.shards_in_hooks.paused():
            hugging_face.export(model, Path(folder).expanduser(), self._current.stage)

    @property
    def _current(self) -> Run:
        if self._run is None:
            raise PipelineError("The strategy has no pipeline until the Trainer has started to fit, validate or test.")
        return self._run

    @property
    def _out_of_step(self) -> bool:
        return self._supervisor is not None and self._supervisor.out_of_step

    @property
    def _is_torn(self) -> bool:
        """Whether the run broke off while other ranks held parts of the model, which can no longer be fetched."""
        return self._out_of_step and self._run is not None and not self._run.stage.weights.is_whole

    @property
    def _stages(self) -> int:
        return self._options.stages or max(1, self.num_nodes * self.num_processes // self._options.tensor_parallel_size)

    @property
    def _replicas(self) -> int:
        return count_replicas(self.num_nodes * self.num_processes, self._stages, self._options.tensor_parallel_size)

    @property
    def _replica(self) -> int:
        return super().global_rank // self._options.tensor_parallel_size % self._replicas

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._replicas, "rank": self._replica}

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        if cls.strategy_name not in strategy_registry:
            strategy_registry.register(cls.strategy_name, cls, description="Pipeline parallelism with replicas")

    @override
    def set_world_ranks(self) -> None:
        """A new Trainer calls this hook first."""
        if old_package.needs_twin(self):
            if (twin := old_package.twin_of(type(self))) is None:
                raise PipelineError(
                    f"A subclass such as {type(self).__name__} needs the Trainer of `lightning.pytorch`. Under "
                    f"`{old_package.NAME}`, use `PPAlignStrategy` itself."
                )
            self.__class__ = twin
            return self.set_world_ranks()
        refusals.check_launch(self._launch)
        if self._options.bitwise and "OMP_NUM_THREADS" not in os.environ:
            # The launcher would divide the cores among the ranks, and kernels round differently for other counts.
            os.environ["OMP_NUM_THREADS"] = "1"
            torch.set_num_threads(1)
        super().set_world_ranks()

    @override
    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        vars(self.launcher)["launch"] = functools.partial(save_and_load.launch_with_last_put_back, self.launcher)

    @override
    def setup_environment(self) -> None:
        assert self._replicas  # refuses before any rank connects
        self._adjustments.close()  # Lightning skips the teardown if an `on_exception` hook raises
        assert self.lightning_module is not None
        # DDP reseeds the RNG here. A step that is never replayed can keep the RNG state, as on a single device.
        # So can lazy layers, which have yet to draw their weights.
        module = self.lightning_module
        keeps_stream = self._replicas == 1 and (not module.automatic_optimization or bool(lazy_layers_of(module)))
        with isolate_rng(self.root_device.type == "cuda") if keeps_stream else contextlib.nullcontext():
            super().setup_environment()
        trainer, enter = self.lightning_module.trainer, self._adjustments.enter_context
        ranks = self._ranks = Ranks(self._stages, self.root_device, self._patience, self._options.tensor_parallel_size)
        self._counting = Counting(ranks)
        supervisor = self._supervisor = Supervisor(trainer, ranks)
        self._run = None
        enter(supervisor.watching())
        self._memory = self._options.memory_limit or devices.usable_memory(ranks, self.parallel_devices or [])
        enter(rnn.never_flattened())
        if is_overridden("configure_model", self.lightning_module):
            enter(mesh_offered(self.lightning_module, ranks.mesh(), ranks.rank))
        # Other ranks may not see the checkpoint that rank 0 has chosen.
        enter(patched([lightning_internals.resuming_from(trainer, lambda path: ranks.broadcast(path, 0))]))
        enter(patched([(trainer, "save_checkpoint", functools.partial(self._save_if_whole, trainer.save_checkpoint))]))
        # The user's `setup` hook may already ask for the loaders.

        def fetcher(gives_iterator: bool) -> Any:
            if gives_iterator:
                return AgreeingIteratorFetcher(ranks, supervisor.signals.obey)
            return AgreeingFetcher(trainer, ranks, supervisor.signals.obey, self._sit_out_prediction)

        enter(lightning_internals.trainer_adjusted(trainer, ranks.replicas, fetcher))
        enter(samplers.built_for_replicas(trainer, ranks))

    @override
    def setup_distributed(self) -> None:
        cluster = self.cluster_environment
        assert cluster is not None
        self.set_world_ranks()
        store = None  # kept until the ranks have connected, since rank 0's also serves the others
        if self.num_nodes > 1 and not dist.is_initialized():
            os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
            waiting = {"timeout": self._patience} if self._patience else {}
            store, rank, size = next(dist.rendezvous("env://", cluster.global_rank(), cluster.world_size(), **waiting))
            network.choose_interface(dist.PrefixStore("lightning_pp", store), rank, size, cluster.main_address)
        uses_gloo = self.num_nodes > 1 and self._get_process_group_backend() == "gloo"
        with network.explained() if uses_gloo else contextlib.nullcontext():
            super().setup_distributed()

    def _sit_out_prediction(self, loader: int) -> None:
        self._current.steps.predict([], (), loader)

    def _save_if_whole(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Save a checkpoint. If the run broke off, only warn: raising in `on_exception` would hide the first error."""
        if self._is_torn or (self._out_of_step and self._run is not None and self._run.stage.shares.count > 1):
            warnings.warn("No checkpoint is saved: the run broke off, and other ranks hold part of it.", stacklevel=2)
        elif self._counting is None or not self._counting.in_step:
            with self._run.stage.shards_in_hooks.paused() if self._run else contextlib.nullcontext():
                save(*args, **kwargs)
        elif (lockstep := self._current.stage.lockstep).is_running:
            with lockstep.paused(), self._counting.as_in_hooks():
                save(*args, **kwargs)
        else:
            raise UncuttableError("The step saves a checkpoint. Save it in a hook such as `on_train_batch_end`.")

    @override
    def setup(self, trainer: Trainer) -> None:
        module, enter = trainer.lightning_module, self._adjustments.enter_context
        assert self.accelerator is not None
        assert self._supervisor is not None
        assert self._counting is not None
        left, self._left_spread = self._left_spread, None
        plan = left[1] if left and left[0] is module else None
        fitting = trainer.state.fn is TrainerFn.FITTING
        refusals.check_module(trainer, module, is_taken_over=plan is not None)
        refusals.check_tensor_parallelism(trainer, module, self._options.tensor_parallel_size, plan is not None)
        options = self._options.agreeing_with(trainer.datamodule, self._replicas)  # type: ignore[attr-defined]
        enter(batch_norm_converted(module, lightning_internals.layer_sync_of(self) if fitting else None))
        self.accelerator.setup(trainer)
        self._run = Run(trainer, self._make_stage(trainer, plan), options, self._supervisor, self._counting)
        refusals.check_need_of_whole_model(trainer, self._run.stage.weights, options)
        enter(sharding_in_force(module))
        enter(self._run.attached(fitting))
        if fitting:
            self.setup_optimizers(trainer)
            refusals.check_optimization(module, self.optimizers, options, self._stages)
            for optimizer in self.optimizers:
                self._adjustments.callback(optimizer.register_state_dict_pre_hook(self._on_optimizer_state).remove)
            lightning_internals.optimizers_to_device(self.optimizers, self.root_device)
            enter(self._run.optimizing())
        self.setup_precision_plugin()

    def _on_optimizer_state(self, optimizer: Optimizer) -> None:
        if self._counting is not None and not self._counting.in_step and self._current.stage.weights.is_spread:
            self._counting.on_optimizer_state(sys._getframe(1))

    def _make_stage(self, trainer: Trainer, plan: Plan | None) -> Stage:
        """Build this rank's stage and place the weights. `plan` says where an earlier run left them, if one did."""
        module, ranks = trainer.lightning_module, self._ranks
        assert ranks is not None
        readiness.announce_random_weights(module)
        is_large = readiness.prepare(module, self.precision_plugin, ranks, self._options, self._memory)
        readiness.give_values(module, ranks, is_large)
        self.precision_plugin.convert_module(module)
        request = self._options.request(module, ranks.stages, MACHINES["cpu"], self._memory, ranks.replicas)
        least = least_memory(module, request, is_training=trainer.state.fn is TrainerFn.FITTING) / ranks.shards
        request = dataclasses.replace(request, machine=devices.rates(ranks, self._options.bitwise, room=least))
        stage = Stage(module, ranks, request, lambda: self.optimizers)
        self._adjustments.enter_context(callbacks_adapted(trainer, stage))
        for average in stage.weights.copies:
            readiness.give_values(average, ranks, is_large)
        if plan is not None:
            stage.weights.take_over(plan)
        elif is_large:
            stage.weights.keep_on_rank_zero()
        self.model_to_device()
        stage.weights.start_alike()
        stage.weights.cut_into_shards()
        return stage

    @override
    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Defer the weights' initialisation. They take no memory until they are needed, so `empty_init` is ignored."""
        with self.precision_plugin.tensor_init_context(), construction.sparing_memory():
            yield

    @override
    def process_dataloader(self, dataloader: object) -> object:
        samplers.check_loader(dataloader, self._replicas)
        return dataloader

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._current.follow_optimizers()

    @override
    def training_step(self, batch: Any, *rest: Any) -> Any:
        assert self.lightning_module is not None
        if not self.lightning_module.automatic_optimization:
            return self._current.steps.optimize(batch, rest)
        if lightning_internals.skips_backward(self.lightning_module.trainer):
            return self._current.steps.forward_only(batch, rest, loss_factors(self.backward_loss))
        return self._current.train(batch, rest, loss_factors(self.backward_loss))

    @override
    def post_backward(self, closure_loss: Tensor) -> None:
        """Average the gradients over the replicas. Only `manual_backward` reaches this hook."""
        if self._replicas > 1 and self._syncs_backward:
            self._collectives.meet()
            self._current.stage.lockstep.average_gradients()

    @override
    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with patched([(self, "_syncs_backward", False)]):
            yield

    @override
    def validation_step(self, batch: Any, *rest: Any) -> Any:
        return self._current.steps.evaluate("validation_step", batch, rest)

    @override
    def test_step(self, batch: Any, *rest: Any) -> Any:
        return self._current.steps.evaluate("test_step", batch, rest)

    @override
    def predict_step(self, batch: Any, *rest: Any) -> Any:
        return self._current.steps.predict(batch, rest)

    @override
    @waits_for("every rank to come to the barrier {name!r}")
    def barrier(self, name: str | None = None) -> None:
        if not self._out_of_step:
            super().barrier(name)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if group is MERGED or not isinstance(tensor, Tensor):
            return tensor
        if self._ranks is None or group not in (None, dist.group.WORLD):
            return super().reduce(tensor, group, reduce_op)
        return self._collectives.reduce(tensor, reduce_op, super().reduce)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._ranks is None or group not in (None, dist.group.WORLD):
            return super().all_gather(tensor, group, sync_grads)
        return self._collectives.all_gather(tensor, sync_grads)

    @property
    def _collectives(self) -> Collectives:
        assert self._ranks is not None
        assert self._counting is not None
        return self._run.collectives if self._run else Collectives(self._ranks, self._counting, None)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum")
        return bool(votes == self.world_size) if all else bool(votes)

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._is_torn:
            raise PipelineError("No checkpoint can be saved: the run broke off, and the other stages hold part of it.")
        if self._run is None:
            return super().lightning_module_state_dict()
        return self._run.checkpoints.state_dict(super().lightning_module_state_dict)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        saved = super().optimizer_state(optimizer)
        if self._run is None or self._out_of_step:
            return saved
        return self._run.checkpoints.optimizer_state(saved, self.optimizers.index(optimizer))

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._run is not None:
            self._run.checkpoints.save(self.checkpoint_io, checkpoint, filepath, storage_options, self._out_of_step)
        elif self.is_global_zero:
            save_and_load.write_file(self.checkpoint_io, checkpoint, filepath, storage_options)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        remove = functools.partial(super().remove_checkpoint, filepath)
        remove() if self._run is None else self._run.checkpoints.folders.after_pending(remove)

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        module, ranks = self.lightning_module, self._ranks
        if ranks is None or self._run is not None:  # a load after the start of a run, such as the Tuner's
            if self._run is not None:
                self._run.checkpoints.folders.finish()
            return files.materialized(save_and_load.read_file(self.checkpoint_io, checkpoint_path, weights_only))
        assert module is not None
        self._left_spread = None
        readiness.forget_other_ranks(module)
        is_large = readiness.prepare(module, self.precision_plugin, ranks, self._options, self._memory)
        unsharded = dict(module.named_parameters(remove_duplicate=False)) if is_large else {}
        return save_and_load.read(self.checkpoint_io, checkpoint_path, weights_only, ranks, unsharded)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._current.checkpoints.resume(checkpoint, self.optimizers)

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._supervisor is not None:
            self._supervisor.on_exception(exception)

    @override
    def teardown(self) -> None:
        self._adjustments.close()
        if self._run is not None and not self._is_torn:
            weights = self._run.stage.weights
            if self._options.reassemble or not (weights.is_spread or (weights.splits and weights.layout)):
                weights.reassemble()
            elif weights.layout is not None:
                self._left_spread = self.lightning_module, weights.layout
        if self._run is not None:
            self._run.checkpoints.folders.may_defer = False  # nothing would wait for a later save
            self._run.checkpoints.folders.finish(alone=self._out_of_step)
        with rnn.never_flattened():
            super(DDPStrategy, self).teardown()  # DDP's own would unwrap the model and revert batch norm


def seed_every_batch(strategy: PPAlignStrategy) -> None:
    """Seed each batch that runs in lockstep, so that `verify` can repeat its random draws in one process."""
    strategy._options = dataclasses.replace(strategy._options, is_seeded=True)


def standing_of(strategy: PPAlignStrategy, step: str) -> Standing:
    """Tell `verify` how a step runs: on which rung of the ladder from micro-batches to a whole batch."""
    return strategy._current.steps.pipeline.router.standings[step]
