import os
from collections import Counter

import pytest
import torch

# Triton reads this when a kernel is defined, so it must be set before any test imports one.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def fast_paths_must_hold_on_a_gpu(request):
    """Or a run would give up a fast path that fails, and the test would pass on the plain one."""
    if request.node.get_closest_marker("gpu") and not request.node.get_closest_marker("falls_back"):
        request.getfixturevalue("monkeypatch").setattr(
            "cpns.engine.runtime.runtime.Runtime.give_up", lambda _, path, why: pytest.fail(f"{path}: {why}")
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            if cases[item.function] % marker.args[0]:
                item.add_marker(pytest.mark.slow)
            cases[item.function] += 1
