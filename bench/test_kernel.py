"""`cpns_loss`, forward and backward, at the last task."""

from functools import partial

import pytest
import torch

from cpns.kernels import cpns_loss
from workloads import DEVICE, ON_GPU, replayed

WIDTH = 512


@pytest.mark.parametrize("launch", ["called", "replayed"])
@pytest.mark.parametrize("way", ["eager", "compiled", "triton"])
@pytest.mark.parametrize("classes", [100, 1000])
@pytest.mark.parametrize("rows", [32, 256])
def test_cpns_loss(measure, rows, classes, way, launch):
    """Called from Python, its time is mostly the host's. Replayed, as in a run, it is the GPU's alone."""
    if not ON_GPU and (way == "triton" or (launch == "replayed" and way == "compiled")):
        pytest.skip("needs a GPU")
    new, activation = classes // 10, torch.bfloat16 if ON_GPU else torch.float32

    def leaf(*shape, dtype=torch.float32):
        return (0.1 * torch.randn(*shape, device=DEVICE, dtype=dtype)).requires_grad_()

    features, projected, logits = (leaf(rows, size, dtype=activation) for size in (WIDTH, WIDTH, classes))
    weight, bias, new_weight = leaf(new + 1, WIDTH), leaf(new + 1), leaf(classes, WIDTH)
    labels = torch.randint(-3, new + 1, (rows,), device=DEVICE)
    loss = partial(cpns_loss, num_old=classes - new, backend="triton" if way == "triton" else "torch")
    if way == "compiled":
        loss = torch.compile(loss, fullgraph=True, dynamic=False)

    def work():
        terms = loss(
            features, weight, bias, labels, logits=logits, new_weight=new_weight, projected=projected
        )
        torch.autograd.grad(terms.loss, (features, projected, logits, weight, bias, new_weight))

    def twenty():
        for _ in range(20):  # in one graph, so that the time is not that of launching it
            work()

    measure(replayed(twenty) if launch == "replayed" else twenty, items=rows, steps=20)
