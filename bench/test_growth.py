"""Ten times the job may cost no more than about ten times the CPU time and the memory.

Each size runs `cpns train` in a process of its own, with a network so small that the rest shows.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

SETTINGS = [
    *("+exp=folder", "model.backbone=convnet", "model.widths=[8,16]", "model.strides=[2,2]"),
    *(
        "data.image_size=32",
        "train.max_steps=2",
        "data.workers=0",
        "runtime.device=cpu",
        "eval.batch_size=32",
    ),
]
# By job: its usual size, and for a size the images of each class, their shape and further settings.
JOBS = {
    "images in a class": (5_000, lambda size: ([size, 10], (32, 32), [])),
    "tasks": (10, lambda size: ([10] * (size + 1), (32, 32), ["scenario.base=2", "scenario.increment=1"])),
    "megapixels": (2.4, lambda size: ([8, 8], (round(816.5 * size**0.5), round(1224.7 * size**0.5)), [])),
}


def make_tree(root, counts, shape):
    """Each class is links to one JPEG of smooth colours."""
    for label, count in enumerate(counts):
        (folder := root / f"class{label:03d}").mkdir(parents=True)
        coarse = np.random.default_rng(label).integers(256, size=(24, 24, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(shape[::-1]).save(folder / "0.jpg", quality=92)
        for index in range(1, count):
            os.link(folder / "0.jpg", folder / f"{index}.jpg")


def train(settings):
    from test_startup import megabytes

    from cpns.engine import api, cli  # noqa: F401  (imports are no part of the job)

    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak resident size
    before, start = megabytes("VmRSS"), time.process_time()
    assert cli.main(["train", *SETTINGS, *settings]) == 0
    return {"cpu_seconds": time.process_time() - start, "peak_mb": megabytes("VmHWM") - before}


@pytest.mark.parametrize("job", JOBS)
def test_cost_grows_no_faster_than_the_job(benchmark, tmp_path, job):
    """One extractor throughout, so that the model itself does not grow with the tasks."""

    def measure(size):
        (counts, shape, settings), run = JOBS[job][1](size), tmp_path / f"run{size}"
        make_tree(data := tmp_path / f"data{size}", counts, shape)
        command = [sys.executable, __file__, "method=icarl", f"data.root={data}", f"run.dir={run}", *settings]
        figures = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        figures["checkpoint_kb"] = sum(path.stat().st_size for path in run.glob("checkpoints/*")) / 1000
        return {"size": size} | figures

    usual = JOBS[job][0]
    small, large = benchmark.pedantic(lambda: [measure(usual), measure(10 * usual)], rounds=1)
    print(f"\n{job}\n{small}\n{large}")
    benchmark.extra_info |= large | {"seconds": large["cpu_seconds"], "smaller": small}
    for figure in ("cpu_seconds", "peak_mb"):
        assert large[figure] < 15 * small[figure]  # with room for noise


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1:])))
