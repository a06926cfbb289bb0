import gc
import os
import re
import sys
from collections import Counter
from copy import deepcopy
from functools import cache

import pytest
import torch
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from cpns.configs.overrides import compose

# Triton reads this when a kernel is defined, so it must be set before any test imports one.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# Hydra deep-copies its whole store for each composition, which is most of the time that one takes.
# It only reads the copy, and copies each config again as it loads it.
ConfigStore.__deepcopy__ = lambda store, _: store


def pytest_collection_finish():
    """Keep the garbage collector from scanning the imported libraries again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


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


@pytest.fixture(autouse=True)
def forget_the_modules_that_a_test_wrote(tmp_path_factory):
    """Or a later test that writes a module of the same name would get this one."""
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
        if file.startswith(str(tmp_path_factory.getbasetemp())):
            del sys.modules[name]


FOLDER_OVERRIDE = re.compile(r"(?P<key>run\.dir|run\.start_from|data\.root)='(?P<path>/[\w/.-]+)'")
composed = cache(compose)


def compose_once(config_name, overrides):
    """Compose as Hydra does, but only once for commands that differ in nothing but their folders."""
    if any(override.startswith("hydra.searchpath=") for override in overrides):  # whose files may change
        return compose(config_name, overrides)
    folders = {each: match for each in overrides if (match := FOLDER_OVERRIDE.fullmatch(each))}
    tree = deepcopy(composed(config_name, tuple(each for each in overrides if each not in folders)))
    for match in folders.values():
        OmegaConf.update(tree, match["key"], match["path"])
    return tree


@pytest.fixture(autouse=True, scope="module")
def reuse_composed_settings(request):
    """Composing takes longer than a tiny run. The tests of `configs/` always compose anew."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "configs":
            patch.setattr("cpns.configs.compose.compose", compose_once)
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            if cases[item.function] % marker.args[0]:
                item.add_marker(pytest.mark.slow)
            cases[item.function] += 1
