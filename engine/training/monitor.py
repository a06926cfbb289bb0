"""What a user sees of a run: progress bars, the log, TensorBoard, other loggers and the profiler's trace."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from tqdm import tqdm

from cpns.configs.schema import RunSettings
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.training.loggers import Loggers
from cpns.engine.training.progress import ProgressLog
from cpns.engine.training.step import TrainStep
from cpns.pipelines.progress import ProgressReporter
from cpns.pipelines.sampler import GlobalBatch, StageSampler

log = logging.getLogger("cpns")
_STEPS_BEFORE_PROFILING = 15  # past compilation and graph capture


class Monitor:
    """Reports on a run. Only the first rank writes, and the others take part in reading the losses."""

    def __init__(
        self,
        settings: RunSettings,
        folder: Path,
        ranks: Ranks,
        steps_done: int,
        progress: ProgressLog | None = None,
        loggers: Loggers | None = None,
    ) -> None:
        self.settings, self.steps_done, self.ranks = settings, steps_done, ranks
        self.progress = progress if ranks.is_main else None
        self._folder, self._is_main = folder, ranks.is_main
        self._writer, self._loggers = None, loggers
        if ranks.is_main:
            from torch.utils.tensorboard import SummaryWriter

            # `purge_step` hides what an interrupted attempt logged after its last checkpoint.
            with patch("socket.gethostname", return_value="cpns"):  # TensorBoard names its file for the host
                self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1)

    def scalars(self, values: dict[str, float], prefix: str) -> None:
        named = {f"{prefix}/{name}": value for name, value in values.items()}
        if self._writer:
            for name, value in named.items():
                self._writer.add_scalar(name, value, self.steps_done)
        if self._loggers:
            self._loggers.log(named, self.steps_done)

    def results(self, results: dict[str, Any]) -> None:
        """Give the loggers the figures of the finished run, by which their tables sort."""
        if self._loggers:
            self._loggers.log(
                {name: results[name] for name in ("avg", "last", "forgetting")}, self.steps_done
            )

    @contextmanager
    def stage(
        self, task: int, index: int, name: str, sampler: StageSampler, first_step: int
    ) -> Iterator["StageMonitor"]:
        title, steps = f"task {task + 1}, stage {name}", sampler.steps - first_step
        with ExitStack() as stack:
            bar = ProgressReporter(self._is_main).bar(title, steps, "steps")
            profiler = None
            if self._is_main and self.settings.profile_steps:
                profiler = stack.enter_context(self._profiler(f"task{task + 1}-{name}.json", steps))
            monitor = StageMonitor(
                self, (task, index), name, title, sampler, first_step, stack.enter_context(bar), profiler
            )
            yield monitor
        log.info("%s: %d steps; %s", title, steps, monitor.latest)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _profiler(self, name: str, steps: int) -> torch.profiler.profile:
        path = self._folder / "traces" / name
        path.parent.mkdir(exist_ok=True)
        active = min(self.settings.profile_steps, max(1, steps - 1))
        skipped = min(_STEPS_BEFORE_PROFILING, steps - active)
        return torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=skipped, active=active, repeat=1),
            on_trace_ready=lambda profile: profile.export_chrome_trace(str(path)),
        )


class StageMonitor:
    """Reports on one stage's steps."""

    def __init__(
        self,
        run: Monitor,
        position: tuple[int, int],  # the task's index and the stage's
        name: str,
        title: str,
        sampler: StageSampler,
        first_step: int,
        bar: tqdm,
        profiler: torch.profiler.profile | None,
    ) -> None:
        self._run, self._position, self._name, self._title = run, position, name, title
        self._sampler, self._done, self._bar, self._profiler = sampler, first_step, bar, profiler
        self._unread_steps = self._unlogged_steps = self._epoch = 0
        self._sums: Counter[str] = Counter()  # read, and not yet logged
        self.latest = ""

    def after_step(self, step: TrainStep, batch: GlobalBatch) -> None:
        run = self._run
        run.steps_done += 1
        self._unread_steps += 1
        self._unlogged_steps += 1
        self._done += 1
        self._bar.update()
        if self._profiler:
            self._profiler.step()
        self._epoch = batch.epoch
        if run.progress:
            run.progress.after_step(len(batch.ids), *self._position, self._done / self._sampler.steps)
        if self._unlogged_steps >= run.settings.log_every or self._done == self._sampler.steps:
            self.log_losses(step)
        elif run.ranks.world_size == 1 and run.progress and run.progress.is_due:
            self.read_losses(step)  # several ranks read them every few seconds in any case

    def read_losses(self, step: TrainStep) -> None:
        """Read the losses from the device, and raise if one is not finite. Logged means are not affected."""
        if not self._unread_steps:
            return
        where = f"{self._title}, epoch {self._epoch + 1}"
        means = step.meter.read(self._unread_steps, where)
        self._sums.update({name: mean * self._unread_steps for name, mean in means.items()})
        self._unread_steps = 0
        self.latest = ", ".join(
            f"{name} {self._sums[name] / self._unlogged_steps:.3g}" for name in step.meter.terms
        )
        self._bar.set_postfix_str(self.latest, refresh=False)
        if self._run.progress and self._run.progress.is_due:
            epochs = -(-self._sampler.steps // self._sampler.steps_per_epoch)
            self._run.progress.print(f"{where} of {epochs}", self.latest)

    def log_losses(self, step: TrainStep) -> None:
        """Write the mean losses since the last call to TensorBoard."""
        self.read_losses(step)
        if self._unlogged_steps:
            means = {name: total / self._unlogged_steps for name, total in self._sums.items()}
            self._run.scalars({**means, "learning_rate": step.optimizers.rates[0]}, self._name)
            self._sums, self._unlogged_steps = Counter(), 0
