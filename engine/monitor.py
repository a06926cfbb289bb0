"""What a user sees of a run: progress bars, the log, TensorBoard and the profiler's trace."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from tqdm import tqdm

from cpns.configs.schema import RunConfig
from cpns.engine.ranks import Ranks
from cpns.engine.step import TrainStep

log = logging.getLogger("cpns")
_STEPS_BEFORE_PROFILING = 15  # past compilation and graph capture


class Monitor:
    """Writes on the first rank only. The others take part in reading the losses."""

    def __init__(self, settings: RunConfig, folder: Path, ranks: Ranks, steps_done: int) -> None:
        self.settings, self.steps_done = settings, steps_done
        self._folder, self._is_main = folder, ranks.is_main
        self._writer = None
        if ranks.is_main:
            from torch.utils.tensorboard import SummaryWriter

            # `purge_step` hides what an interrupted attempt logged after its last checkpoint.
            self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1)

    def scalars(self, values: dict[str, float], prefix: str) -> None:
        if self._writer:
            for name, value in values.items():
                self._writer.add_scalar(f"{prefix}/{name}", value, self.steps_done)

    @contextmanager
    def stage(self, task: int, name: str, steps: int) -> Iterator["StageMonitor"]:
        title = f"task {task + 1}, stage {name}"
        with ExitStack() as stack:
            # `disable=None` keeps bars out of output that goes to a file.
            bar = tqdm(total=steps, desc=title, leave=False, disable=None if self._is_main else True)
            profiler = None
            if self._is_main and self.settings.profile_steps:
                profiler = stack.enter_context(self._profiler(f"task{task + 1}-{name}.json", steps))
            monitor = StageMonitor(self, name, title, steps, stack.enter_context(bar), profiler)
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
    def __init__(
        self,
        run: Monitor,
        name: str,
        title: str,
        steps: int,
        bar: tqdm,
        profiler: torch.profiler.profile | None,
    ) -> None:
        self._run, self._name, self._title, self._steps_left = run, name, title, steps
        self._bar, self._profiler = bar, profiler
        self._unread_steps = self._epoch = 0
        self.latest = ""

    def after_step(self, step: TrainStep, epoch: int) -> None:
        self._run.steps_done += 1
        self._unread_steps += 1
        self._steps_left -= 1
        self._bar.update()
        if self._profiler:
            self._profiler.step()
        self._epoch = epoch
        if self._unread_steps >= self._run.settings.log_every or not self._steps_left:
            self.read_losses(step)

    def read_losses(self, step: TrainStep) -> None:
        """Log the means since the last reading. Raises if one is not finite."""
        if not self._unread_steps:
            return
        means = step.meter.read(self._unread_steps, f"{self._title}, epoch {self._epoch + 1}")
        self._unread_steps = 0
        self._run.scalars({**means, "learning_rate": step.optimizers.rates[0]}, self._name)
        self.latest = ", ".join(f"{name} {means[name]:.3g}" for name in step.meter.terms)
        self._bar.set_postfix_str(self.latest, refresh=False)
