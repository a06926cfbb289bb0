"""A run's position does not depend on the number of ranks."""

import pytest

from cpns.engine.storage.run_folder import RunFolder
from cpns.engine.training import workload
from cpns.engine.training.monitor import StageMonitor
from support import train, write_class_folders

# With 44 images an epoch has 3 steps on 1 or 2 ranks. On more, the last four images join the batch before.
SETTINGS = (
    *("train.batch_size=20", "train.max_steps=null", "train.first.epochs=4", "train.later.epochs=3"),
    *("scenario.max_tasks=2", "memory.total=8", "run.log_every=1", "run.save_every=0", "plugin=none"),
)


def train_as_if_on(ranks, folder, settings, start=None):
    """One process with the plan of so many. Returns its checkpoints, and each step's place, view and rate."""
    checkpoints, steps, write, plan = [], [], RunFolder.write_checkpoint, workload.StageSampler
    if start:
        with RunFolder(folder).claim():
            write(RunFolder(folder), start)
    with pytest.MonkeyPatch.context() as patch:
        real = StageMonitor.after_step

        def after_step(monitor, step, batch):
            steps.append(
                (*monitor._position, batch.epoch, int(batch.view_seeds[0, 0]), step.optimizers.rates[0])
            )
            real(monitor, step, batch)

        patch.setattr(StageMonitor, "after_step", after_step)
        patch.setattr(
            workload, "StageSampler", lambda *given, **named: plan(*given, **named | {"ranks": ranks})
        )
        patch.setattr(RunFolder, "write_checkpoint", lambda *a: (checkpoints.append(a[1]), write(*a)))
        train(folder, *settings)
    return checkpoints, steps


@pytest.mark.parametrize(("before", "after"), [(8, 1), (1, 3)])
@pytest.mark.sampled(2)
def test_a_run_goes_on_at_the_same_epoch_and_rate(tmp_path, before, after):
    settings = (
        *write_class_folders(tmp_path / "data", [22, 22, 18, 18], 1),
        *SETTINGS,
        "run.keep_images=false",
    )
    checkpoints, first = train_as_if_on(before, tmp_path / "first", settings)
    _, whole = train_as_if_on(after, tmp_path / "whole", settings)
    assert len(first) != len(whole) and set(first) & set(whole) == set(min(first, whole, key=len))
    for index, checkpoint in enumerate(c for c in checkpoints if c["progress"]):
        _, rest = train_as_if_on(after, tmp_path / str(index), settings, checkpoint)
        assert rest == whole[len(whole) - len(rest) :]
        # The step that was next; if that is now part of the one before, that one.
        upcoming = [step for step in first[index + 1 : index + 2] if step in whole] or first[
            index : index + 1
        ]
        ended = not checkpoint["progress"]["optimizers"]
        assert rest[:1] == (first[index + 1 : index + 2] if ended else upcoming)
    assert index == len(first) - 1
