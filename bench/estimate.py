"""The ImageNet command's time on eight GPUs, from one rank's measured share of each stage."""

from typing import Any

import numpy as np

from cpns.configs.compose import load_config
from cpns.engine.training.forecast import planned_work
from cpns.pipelines.index import ImageSet
from cpns.pipelines.scenario import Scenario, split_into_tasks

RANKS = 8
TRAIN_IMAGES, TEST_IMAGES = 1_281_167, 50_000
# Assumed, for GPUs that NVLink joins: two thirds of an H100's 450 GB/s each way, and a slow small all-reduce.
LINK_BYTES_PER_SECOND, LATENCY_SECONDS = 300e9, 40e-6
_BUCKET_BYTES = 25 * 2**20  # DDP's


def collective_seconds(share: dict[str, Any]) -> float:
    """Of a step, as if none overlapped with computing. A ring moves 2(n − 1)/n times a tensor's size."""
    calls = len(share["gathered_bytes"]) + 1 + -(-share["gradient_bytes"] // _BUCKET_BYTES)
    moved = 2 * (RANKS - 1) / RANKS * (share["gradient_bytes"] + sum(share["gathered_bytes"]))
    return calls * LATENCY_SECONDS + moved / LINK_BYTES_PER_SECOND


def estimate(benchmarks: dict[str, Any]) -> list[tuple[str, int | None, float]]:
    """Rows of (part, steps, seconds). A step's time is linear in the task, from the second to the tenth."""
    config = load_config(["+exp=imagenet1k_tagfex_cpns", "model.backbone=convnet"])  # the steps are the same
    images = ImageSet(np.arange(TRAIN_IMAGES) * 1000 // TRAIN_IMAGES, [""] * TRAIN_IMAGES)
    first, *later = planned_work(config, Scenario([], split_into_tasks(1000, None, 100), images, images))
    share = benchmarks["share[1-0]"]
    rows: list[tuple[str, int | None, float]] = [
        ("Task 1", first[0].steps, first[0].steps * share["seconds"])
    ]
    collectives = first[0].steps * collective_seconds(share)
    for index, stage in enumerate(later[0]):
        second, tenth = (benchmarks[f"share[{task}-{index}]"] for task in (2, 10))
        steps = np.array([task[index].steps for task in later])
        seconds = steps @ np.linspace(second["seconds"], tenth["seconds"], len(later))
        rows.append((f"Tasks 2 to 10, stage `{stage.name}`", int(steps.sum()), seconds))
        collectives += steps @ np.linspace(collective_seconds(second), collective_seconds(tenth), len(later))
    rows.append(("Collectives, from their sizes and number", None, collectives))
    between = benchmarks["share_of_the_work_between_stages"]
    # Every task is charged for ten extractors, all the test images, and the largest checkpoint.
    read = TRAIN_IMAGES + 10 * (config.memory.total + TEST_IMAGES)
    saves = sum(seconds for *_, seconds in rows) / config.run.save_every + 4 * 10
    rows.append(("Features for herding and evaluation", None, read / between["items_per_second"]))
    rows.append(("Checkpoints", None, saves * between["save_seconds"]))
    return rows
