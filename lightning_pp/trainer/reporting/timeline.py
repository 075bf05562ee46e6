"""Measure the logged batches, and hand the results to the loggers."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_warn

from lightning_pp._compat import lightning_internals
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.runtime.timeline import Measurement, Stopwatch, duration, from_zero, idle_share
from lightning_pp.trainer.reporting.charts import picture, trace


class Timeline:
    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._folder = Path(trainer.log_dir or trainer.default_root_dir, "timeline")
        self._measured = 0

    @contextlib.contextmanager
    def measuring(self) -> Iterator[Stopwatch | None]:
        """Enter this around a training batch. It yields a stopwatch if the batch is logged. All ranks must call it."""
        ranks = self._ranks
        stopwatch = Stopwatch(ranks.device) if lightning_internals.logs_this_batch(self._trainer) else None
        yield stopwatch
        if stopwatch is None:
            return
        ranks.exchange(None)
        everyone = ranks.gather(stopwatch.read())
        stages = everyone[:: ranks.pipelines][::-1]  # of replica 0
        if any(stage.spans for stage in stages):
            self._show(from_zero(stages), sum(measurement.samples for measurement in ranks.of_heads(everyone)))

    def _show(self, stages: Sequence[Measurement], samples: int) -> None:
        scalars = {"timeline/samples_per_second": samples / duration(stages)}
        for number, stage in enumerate(stages):
            scalars[f"timeline/idle_share/stage_{number}"] = idle_share(stage, stages)
            scalars[f"timeline/peak_memory_mib/stage_{number}"] = stage.peak_memory / 2**20
        step = lightning_internals.write_to_loggers(self._trainer, scalars)
        self._measured += 1
        if self._measured & (self._measured - 1):  # drawing is slow, so draw only when the count is a power of two
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / f"step-{step}.json").write_text(json.dumps(trace(stages)))
        try:
            figure = picture(stages, step)
        except ImportError:
            rank_zero_warn("The timeline's picture needs matplotlib: `pip install 'lightning-pp[timeline]'`.")
            return
        figure.savefig(self._folder / f"step-{step}.png")
        for logger in self._trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_figure("timeline", figure, step, close=False)
