"""The published presets against the papers' numbers."""

from dataclasses import asdict
from itertools import product

import pytest
import torch

from cpns.configs.compose import load_config
from cpns.configs.datasets import DATASETS
from cpns.configs.errors import UserError
from cpns.configs.methods import METHODS, PLUGINS, check_pair
from cpns.engine.methods.build import make_method
from cpns.engine.models.backbones import build_extractor
from cpns.engine.storage.results import results_from
from cpns.pipelines.augment.policy import make_policy
from cpns.pipelines.scenario import split_into_tasks
from support import PAIRS, ROOT, checkpoint_of

CLASSES = {"cifar100": 100, "imagenet100": 100, "imagenet1k": 1000, "cub200": 200}
SINGLE = ("finetune", "lwf", "lwf_replay", "icarl", "bic", "lucir")
CELLS = [(dataset, split) for dataset in CLASSES for split in DATASETS[dataset].splits]


def preset(dataset, method, plugin="none", *overrides):
    return load_config([f"+exp={dataset}_{method}_{plugin}".removesuffix("_none"), *overrides])


def course(schedule):
    return schedule.epochs, schedule.lr, schedule.decay, schedule.milestones, schedule.weight_decay


def check_cell(dataset, split, method, plugin):
    config = preset(dataset, method, plugin, f"split={split}")
    base, increment = map(int, split.split("-"))
    cifar, half = dataset == "cifar100", dataset != "cub200" and base != increment
    tasks = split_into_tasks(CLASSES[dataset], config.scenario.base, config.scenario.increment)
    assert (config.data.dataset, config.method.name, config.plugin.name) == (dataset, method, plugin)
    assert [task.num_new for task in tasks] == [base] + [increment] * ((CLASSES[dataset] - base) // increment)

    budget = (20_000 if dataset == "imagenet1k" else 2_000, None)
    parameters = 11_168_832 if cifar else 11_176_512
    if method in SINGLE:
        rate = {"cscct": 0.4 if cifar else 0.02}.get(plugin, 0.1)
        later = (160, rate, "step", [80, 120], 5e-4) if cifar else (90, rate, "step", [30, 60], 1e-4)
        first = (90, 0.2, *later[2:]) if plugin == "cwd" and not cifar else later
        budget = (None, 20)
    elif method in ("memo", "ewc", "podnet"):
        first, later = (200, 0.1, "step", [60, 120, 170], 5e-4), (170, 0.1, "step", [80, 120, 150], 2e-4)
        parameters = 463_504 if cifar else parameters
        if method == "ewc":
            later = (180, 0.1, "step", [70, 120, 150], 2e-4)
        if method == "podnet":
            first = later = (160, 0.1, "cosine", [], 5e-4)
            budget = (None, 20)
    elif method == "foster":
        first, later = (200, 0.1, "cosine", [], 5e-4), (170, 0.1, "cosine", [], 5e-4)
        budget, parameters = (None, 20) if half else budget, 463_504 if cifar else parameters
    else:
        first, later = (200, 0.1, "step", [60, 120, 170], 5e-4), (170, 0.1, "step", [80, 120, 150], 2e-4)
        parameters = 11_168_832 if base != increment or dataset == "cub200" else parameters
    assert (course(config.train.first), course(config.train.later)) == (first, later)
    assert (config.memory.total, config.memory.per_class) == budget
    assert config.train.batch_size == (256 if (dataset, method) == ("imagenet100", "foster") else 128)
    assert config.train.clip_norm == (5 if dataset == "cub200" and "tagfex" in method else None)
    assert (config.train.rebalance, config.bank.views) == ("published", 0)
    if plugin == "cpns":
        cpns = config.plugin
        assert (cpns.lam, cpns.gamma, cpns.beta) == (0.5, 1, 0.05)
        assert (cpns.staged, cpns.intra_epochs, cpns.intra_replay) == (True, 100, False)
    policy, strong = make_policy(config), method in ("foster", "tagfex", "tagfex_p")
    assert policy.autoaugment == (("cifar10" if cifar else "imagenet") if strong else "none")
    assert policy.brightness == pytest.approx(0 if method in SINGLE else 63 / 255)
    with torch.device("meta"):
        extractor = build_extractor(config.model)
    assert sum(parameter.numel() for parameter in extractor.parameters()) == parameters


@pytest.mark.parametrize(("method", "plugin"), PAIRS)
def test_every_pair_has_the_published_recipe(method, plugin):
    check_cell(*CELLS[PAIRS.index((method, plugin)) % len(CELLS)], method, plugin)


@pytest.mark.slow
@pytest.mark.parametrize(("dataset", "split"), CELLS)
def test_every_cell_has_the_published_recipe(dataset, split):
    for pair in PAIRS:
        check_cell(dataset, split, *pair)


def test_what_depends_on_the_dataset_or_the_split():
    assert preset("cifar100", "foster").method.alignment_betas == pytest.approx(
        [0.98 - 0.005 * t for t in range(9)]
    )
    assert preset("cifar100", "foster", "none", "split=50-10").method.alignment_betas == [0.94]
    foster = make_method(preset("imagenet100", "foster", "cpns")).host
    assert (foster.settings.alignment_betas, course(foster.compression)) == (
        [0.97],
        (130, 0.1, "cosine", [], 0),
    )
    for dataset, less_forget, decorrelation in (("cifar100", 5, 0.5), ("imagenet1k", 10, 0.75)):
        config = preset(dataset, "lucir", "cwd")
        assert (config.method.less_forget_weight, config.plugin.weight) == (less_forget, decorrelation)
        assert (config.scenario.base, config.scenario.increment) == (
            CLASSES[dataset] // 2,
            CLASSES[dataset] // 10,
        )


def test_naming_a_method_equals_naming_its_preset_and_leaves_a_reduced_protocol_as_it_is():
    assert preset("cifar100", "der", "none", "method=lucir", "plugin=cscct") == preset(
        "cifar100", "lucir", "cscct"
    )
    small = load_config(["+exp=cifar100_small"])
    for method in ("foster", "tagfex_p", "lucir"):
        config = load_config(["+exp=cifar100_small", f"method={method}"])
        for part in ("train", "augment", "memory", "model"):
            assert getattr(config, part) == getattr(small, part)


@pytest.mark.parametrize("plugin", ["none", "cpns"])
def test_the_fitted_proxy_is_the_small_one_on_fewer_images_for_longer(plugin):
    changes = "data.validation=0.8 memory.total=400 train.epoch_scale=5 train.min_tail=64"
    fit, small = (
        load_config(f"+exp={preset} plugin={plugin} run.dir=run".split())
        for preset in ("cifar100_fit", f"cifar100_small {changes}")
    )
    assert fit == small


@pytest.mark.parametrize(
    ("ours", "base"), [("cifar100_fit_best", "cifar100_fit"), ("cifar100_strong", "cifar100_der")]
)
def test_our_recipe_has_the_network_images_and_exemplars_of_what_it_is_compared_with(ours, base):
    ours, base = (load_config([f"+exp={preset}"]) for preset in (ours, base))
    for part in ("data", "scenario", "memory", "model", "plugin"):
        assert getattr(ours, part) == getattr(base, part), part
    assert ours.train.later.optimizer == "muon"


def test_every_other_pair_is_refused_with_the_valid_ones():
    assert len(PAIRS) == 26
    with pytest.raises(UserError, match="plugin=cpns does not go with method=icarl"):
        preset("cifar100", "icarl", "cpns")
    valid = {*PAIRS, *product(METHODS, ["none"]), ("der_adapter", "cpns")}
    for method, plugin in set(product(METHODS, ["none", *PLUGINS])) - valid:
        with pytest.raises(UserError) as refusal:
            check_pair(method, plugin)
        for other_method, other_plugin in PAIRS:
            assert other_plugin != plugin or other_method in str(refusal.value)
            assert other_method != method or other_plugin in str(refusal.value)


def test_a_finished_run_records_the_published_preset_that_it_equals():
    checkpoint = checkpoint_of(ROOT / "tests/fixtures/v4/tagfex-cpns")
    assert results_from(checkpoint, "head", finished=True)["preset"] is None
    checkpoint["config"] = asdict(preset("cifar100", "tagfex", "cpns", "split=50-10", "seed=3"))
    assert results_from(checkpoint, "head", finished=True)["preset"] == "cifar100_tagfex_cpns split=50-10"
