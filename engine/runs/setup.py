"""The set-up that training, `--plan`, `eval` and `check` share: model, data, runtime and loader."""

import logging
import platform
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from cpns.configs.schema import Config
from cpns.configs.stored import restore_config
from cpns.engine import __version__
from cpns.engine.methods.base import Method
from cpns.engine.methods.build import ExtractorMaker, make_method
from cpns.engine.runs.data import convert_for_model, make_loader, make_scenario
from cpns.engine.runs.preprocessing import settle_architecture, settle_preprocessing
from cpns.engine.runs.start import Start
from cpns.engine.runtime.choices import resolve_runtime
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.runtime.runtime import Runtime
from cpns.engine.runtime.self_check import check_dali, check_fast_paths
from cpns.engine.training.forecast import estimate_steps
from cpns.kernels.backend import HAS_TRITON
from cpns.pipelines.augment.policy import make_policy
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Loader
from cpns.pipelines.loaders.choice import choose_loader
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")


@dataclass
class Setup:
    config: Config
    method: Method  # not yet grown for any task
    new_extractor: ExtractorMaker
    scenario: Scenario
    runtime: Runtime
    loader_name: str
    _versions: dict[str, str] = field(default_factory=dict)

    def open_loader(self, images: ImageSet, stack: ExitStack) -> Loader:
        """Check the fast paths, and open the loader until `stack` closes. Pillow replaces a faulty DALI."""
        config, runtime = self.config, self.runtime
        check_fast_paths(config, runtime, self.loader_name)
        loader = make_loader(self.loader_name, config, runtime.ranks, runtime.augment_kernel)
        opened = stack.enter_context(ExitStack())
        opened.callback(loader.close)
        if not check_dali(runtime, self.loader_name, loader, images):
            opened.close()
            self.loader_name, loader = "torchvision", make_loader("torchvision", config, runtime.ranks)
            opened.callback(loader.close)
        self._versions = _versions(self.loader_name)
        return loader

    def summary(self) -> dict[str, Any]:
        """Return what computes the run at this moment, for the `runtime` field of its results."""
        return {**self.runtime.summary(), "loader": self.loader_name, "versions": self._versions}

    def log_choices(self) -> None:
        """Log what `auto` has picked, and why."""
        reasons = self.runtime.reasons
        for name, choice in self.summary().items():
            if name not in ("given_up", "versions"):
                log.info("%s: %s%s", name, choice, f" ({reasons[name]})" if name in reasons else "")


def set_up(
    config: Config, ranks: Ranks, start: Start, *, fetch_weights: bool = False, any_size: bool = False
) -> Setup:
    """Build the model, list the data, and choose how this machine computes. Nothing is written.

    It fills in the settings of preprocessing that `config` leaves open. `fetch_weights` loads a pretrained
    backbone's weights, and `any_size` accepts pictures of other sizes than the dataset's.
    """
    earlier = restore_config(start.on_same_data["config"], builds=()) if start.on_same_data else None
    settle_preprocessing(config, earlier)
    settle_architecture(config, earlier, is_new=start.kind == "new")
    # The model comes first, so that a mistake in it does not wait for a million files to be listed.
    policy, new_extractor = make_policy(config), ExtractorMaker(config, fetch_weights)
    method = make_method(config, new_extractor)
    scenario = start.scenario or make_scenario(config, ranks, is_new=start.kind == "new")
    scenario = convert_for_model(scenario, config, any_size)
    steps = partial(estimate_steps, config, scenario, start.inherited_tasks)
    runtime = resolve_runtime(config, ranks, steps, method.capturable)
    if start.precision:
        runtime.keep_precision(start.precision)
    loader, runtime.reasons["loader"] = choose_loader(
        config.data.loader, policy, scenario.train, ranks.device
    )
    return Setup(config, method, new_extractor, scenario, runtime, loader)


def _versions(loader: str) -> dict[str, str]:
    packages = ["torch", "torchvision", "numpy", "pillow", *(["triton"] if HAS_TRITON else [])]
    versions = {"cpns": __version__, "python": platform.python_version(), "cuda": str(torch.version.cuda)}
    versions |= {package: version(package) for package in packages}
    if loader == "dali":
        from nvidia import dali

        versions["dali"] = dali.__version__
    return versions
