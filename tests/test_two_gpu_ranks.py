"""The ImageNet command on two NCCL ranks that share one GPU. Without a GPU, the same on gloo.

They show that it is right, and nothing of its speed: the ranks take turns, and talk over a socket.
"""

import sys

import pytest
import torch

from cpns.engine.runtime.ranks import Ranks, join_ranks
from cpns.pipelines.sampler import rank_slice
from photos import imagenet_tree
from support import (
    ROOT,
    checkpoint_of,
    finish_together,
    gradients,
    logged,
    make_step,
    random_images,
    results_of,
    start_two_nodes,
)

ON_GPU = torch.cuda.is_available()
pytestmark = pytest.mark.slow
# Each stage is long enough to capture its full batch, and the first its tail too.
SHORT = ("scenario.max_tasks=2", "train.max_steps=16", "train.batch_size=32", "run.log_every=1")
SHORT += ("data.image_size=32", "model.backbone=convnet", "run.keep_images=false", "data.workers=2")
SHORT += ("train.first.lr=0.01", "train.later.lr=0.01", "runtime.precision=fp32", "runtime.steps_ahead=3")
TAGS = (
    "train/classification",
    "train/contrastive",
    "projector/projection",
    "joint/classification",
    "joint/predictive",
)


@pytest.fixture
def command(tmp_path):
    pytest.importorskip("nvidia.dali")
    return (*imagenet_tree(tmp_path, images_a_class=2), *SHORT)


def test_captured_steps_that_are_stopped_and_resumed_follow_eager_ones(command, tmp_path):
    eager, captured = (f"run.dir={tmp_path / name}" for name in ("eager", "captured"))
    reference = start_two_nodes(ROOT / "engine/train.py", *command, eager, "runtime.cuda_graph=false")
    stopped = start_two_nodes(ROOT / "tests/killed.py", "SIGTERM", 1, "intra:12", 0, *command, captured)
    outputs = [process.communicate(timeout=400)[0] for process in stopped]
    assert all("Stopped. The same command" in output for output in outputs), outputs
    assert 12 < checkpoint_of(tmp_path / "captured")["progress"]["step"] < 16
    finish_together([*start_two_nodes(ROOT / "engine/train.py", *command, captured), *reference], timeout=400)
    used = results_of(tmp_path / "captured")["runtime"]
    assert (used["cuda_graph"], used["ranks"], used["loader"]) == (ON_GPU, 2, "dali")
    assert not used["given_up"]
    found, expected = logged(tmp_path / "captured"), logged(tmp_path / "eager")
    for tag in TAGS:
        assert found[tag] == pytest.approx(expected[tag], rel=3e-2 if ON_GPU else 1e-5), tag


def several_steps(ranks, *overrides):
    """The gradients of the fourteenth step, which two ranks replay, and what it leaves in the norm layers."""
    method, step = make_step("train.later.lr=1e-4", "plugin.projector_joint_lr=1e-5", *overrides, ranks=ranks)
    if not ON_GPU:
        method.eval()  # a CPU has no SyncBatchNorm
    for index in range(14):
        images = random_images(2, 7, seed=index)[:, rank_slice(7, ranks.rank, ranks.world_size)].flatten(0, 1)
        step(images.to(ranks.device), (torch.tensor([0, 6, 3, 7, 5, 4, 6], device=ranks.device) + index) % 8)
    outcome = gradients(method) | {name: b.clone() for name, b in method.named_buffers() if "running" in name}
    step.close()
    return outcome


def test_two_ranks_with_shared_batchnorm_and_two_streams_have_the_gradients_of_one(tmp_path):
    finish_together(start_two_nodes(__file__, tmp_path), timeout=400)
    expected = torch.load(tmp_path / "alone.pt", map_location="cpu")
    for way in ("eager", "captured"):
        for name, found in torch.load(tmp_path / f"{way}.pt", map_location="cpu").items():
            assert (found - expected[name]).norm() <= 2e-2 * expected[name].norm() + 1e-6, (way, name)


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    with join_ranks("auto") as both:
        shared = f"runtime.sync_batchnorm={ON_GPU}"
        outcomes = {
            "alone": several_steps(Ranks(both.device), "runtime=plain"),
            "eager": several_steps(both, shared, "runtime.cuda_graph=false"),
            "captured": several_steps(both, shared, f"runtime.cuda_graph={ON_GPU}"),
        }
        for way, outcome in outcomes.items() if both.is_main else ():
            torch.save(outcome, f"{sys.argv[1]}/{way}.pt")
