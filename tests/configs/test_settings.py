import sys
from dataclasses import asdict, dataclass
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch

from cpns.configs.compose import load_config
from cpns.configs.errors import UserError
from cpns.configs.fields import POSITIVE, one_of, setting
from cpns.configs.method_settings import CpnsSettings
from cpns.configs.methods import ENTRIES, default_settings
from cpns.configs.published import matching_preset
from cpns.configs.schema import AugmentSettings, learning_settings
from cpns.configs.stored import restore_config
from cpns.engine import cli
from cpns.engine.methods.build import make_method
from cpns.engine.methods.lucir import Lucir
from cpns.engine.models.backbones import build_extractor
from cpns.kernels.cpns.reference import DISTANCES, SURROGATES
from cpns.pipelines.augment.autoaugment import sub_policies
from support import ON_CPU, TINY


def test_a_published_split_brings_its_stem_and_ones_own_changes_nothing_else():
    published = load_config(["+exp=imagenet100_der", "split=50-10"])
    own = load_config(["+exp=imagenet100_der", "scenario.base=50"])
    assert (published.scenario.base, published.model.stem, own.model.stem) == (50, "fine", "standard")


@pytest.mark.parametrize(
    ("preset", "epochs"), [("cifar100_small", (4, 1, 12)), ("cifar100_mini", (6, 1, None))]
)
def test_the_reduced_protocols_shorten_the_stages_of_cpns(preset, epochs):
    plugin = load_config([f"+exp={preset}", "method=tagfex", "plugin=cpns"]).plugin
    assert (plugin.intra_epochs, plugin.projector.epochs, plugin.joint_epochs) == epochs


def test_a_budget_on_the_command_line_replaces_the_presets():
    memory = load_config(["+exp=cifar100_der", "memory.per_class=20"]).memory
    assert (memory.total, memory.per_class) == (None, 20)


def test_the_runtime_is_no_part_of_the_recipe():
    assert learning_settings(asdict(load_config(["+exp=demo"]))) == learning_settings(
        asdict(load_config(["+exp=demo", "runtime=plain"]))
    )


@pytest.mark.parametrize("path", ["/data/my photos (2)/été,[x]=1", "~/it's"])
def test_paths_need_no_quoting(path):
    assert load_config(["+exp=demo", f"data.root={path}"]).data.root == path


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batchsize=8", "Did you mean train.batch_size"),
        ("+train.batchsize=8", "Did you mean train.batch_size"),
        ("+trian.batch_size=8", "trian"),
        ("plugin.lamda=1", "Did you mean plugin.lam"),
        ("+plugin.lamda=1", "lamda"),
        ("+method.typo=1", "typo"),
        ("model.options.width=1", r"write \+model.options.width="),
        ("train.batch_size=many", "train.batch_size"),
        ("train.batch_size=0", "above 0"),
        ("train.later.lr=nan", "finite"),
        ("method=tagfx", "Did you mean tagfex"),
        ("runtime.compile=maybe", "one of auto, true, false"),
        ("runtime.steps_ahead=many", "auto or from 0 to 16"),
        ("runtime.steps_ahead=-1", "auto or from 0 to 16"),
        ("plugin.surrogate=exp", "probability, log"),
        ("scenario.increment=[2,0]", "above 0"),
        ("scenario.increment=two", "whole number"),
        ("split=50-10", "not a published split of digits"),
        ("data.image_size=0", "data.image_size is 0"),
        ("augment.crop=centre", "augment.crop is 'centre', and must be one of pad, resized"),
        ("augment.padding=-1", "augment.padding is -1"),
        ("augment.fill=256", "augment.fill is 256"),
        ("augment.min_area=0", "augment.min_area is 0"),
        ("augment.interpolation=nearest", "augment.interpolation is 'nearest'"),
        ("augment.eval_crop=0.1", "augment.eval_crop is 0.1"),
        ("augment.brightness=nan", "augment.brightness is nan"),
        ("augment.autoaugment=cifar100", "augment.autoaugment is 'cifar100'"),
        ("augment.cutout=-2", "augment.cutout is -2"),
        ("augment.mean=[0.5]", "augment.mean is .*three numbers"),
        ("augment.mean=[]", "augment.mean is .*three numbers"),
        ("augment.std=[1,0,1]", "augment.std is .*above 0"),
        ("seed", "key=value"),
        ("seed=[1", "Cannot read"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        make_method(load_config(["+exp=demo", override]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a preset"),
        (["+exp=cifar100_dre"], "Did you mean cifar100_der"),
        (["+exp=imagenet1k_tagfex_cpns", "data.root=no-such-folder"], "no-such-folder"),
        (["+exp=folder"], "data.root=DIR"),
        (["+exp=folder", "data.root=no-such-folder"], "no-such-folder"),
        ([*TINY, "model.backbone=timm/resnet81"], "resnet81"),
        ([*TINY, "method=bic", "plugin=none", "memory.total=11"], "Set memory.total to 12 or more"),
        ([*TINY, "method=foster", "bank.views=4"], "cannot use the feature bank"),
        ([*TINY, "method=custom", "method._target_=os.system"], "no subclass"),
        ([*TINY, "memory.total=5"], "Set memory.total to 6 or more"),
        ([*TINY, "memory.per_class=2"], "exactly one"),
        ([*TINY, "train.batch_size=1"], "global batch"),
        ([*TINY, *ON_CPU, "runtime.cuda_graph=true"], "no GPU"),
        ([*TINY, *ON_CPU, "runtime.optimizer=apex"], "apex needs"),
        ([*TINY, "runtime.kernels=triton", "plugin.distance=mse"], "serves only"),
        ([*TINY, "bank.views=4", "bank.max_gb=1e-5"], "bank.max_gb"),
    ],
)
def test_the_command_refuses_in_a_few_lines_and_leaves_nothing(
    arguments, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["train", *arguments]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) <= 3
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "override",
    [
        *("train.first.lr=1e-3", "train.first.milestones=[1, 2]", "runtime.compile=false", "eval.every=null"),
        *(
            "data.root=/my photos/été,[x]=1",
            "run.name='a b'",
            "run.name=007",
            "train.later.lr=${train.first.lr}",
        ),
    ],
)
def test_a_stored_run_reads_a_setting_as_a_new_one_does(override):
    stored = asdict(load_config(["+exp=demo", "run.dir=x", "eval.every=2"]))
    assert restore_config(stored, [override]) == load_config(
        ["+exp=demo", "run.dir=x", "eval.every=2", override]
    )


@pytest.mark.parametrize("override", ["method=der", "plugin=none"])
def test_a_stored_run_keeps_its_method_and_plugin(override):
    with pytest.raises(UserError, match="cannot change in a stored run"):
        restore_config(asdict(load_config(["+exp=demo"])), [override])


def test_resnet9_refuses_images_that_its_pooling_would_leave_nothing_of():
    smallest = load_config(["+exp=demo", "model.backbone=resnet9", "data.image_size=8"])
    assert build_extractor(smallest.model, 8).eval()(torch.zeros(1, 3, 8, 8)).shape[2:] == (1, 1)
    with pytest.raises(UserError, match="image_size of 8 or more"):
        load_config(["+exp=demo", "model.backbone=resnet9", "data.image_size=7"])


@pytest.mark.parametrize("group", ENTRIES)
def test_each_entry_describes_its_class(group):
    for name, entry in ENTRIES[group].items():
        kind = resolve_name(default_settings(group)[name]._target_)
        assert kind.Settings is entry.settings, name
        assert kind.keeps_exemplars == ("memory" not in entry.ignores), name
        for plugin in entry.plugins:
            assert issubclass(kind, resolve_name(default_settings("plugin")[plugin]._target_).host_type)


def test_the_choices_of_cpns_are_those_that_the_loss_has():
    rules = {key: traits.rules for key, _, traits in CpnsSettings().walk()}
    assert rules["distance"][0].wanted == one_of(*DISTANCES).wanted
    assert rules["surrogate"][0].wanted == one_of(*SURROGATES).wanted


def test_the_choices_of_autoaugment_are_tables_that_exist():
    rules = {key: traits.rules for key, _, traits in AugmentSettings().walk()}
    names = rules["autoaugment"][0].wanted.removeprefix("one of none, ").split(", ")
    assert [len(sub_policies(name)) for name in names] == [25, 25]


class Wider(Lucir):
    @dataclass
    class Settings(Lucir.Settings):
        factor: int = setting(2, POSITIVE)


def test_a_class_from_outside_can_nest_its_settings(monkeypatch):
    monkeypatch.setitem(sys.modules, "lab", SimpleNamespace(Wider=Wider))
    custom = ("plugin=none", "method=custom", "method._target_=lab:Wider", "+method.options.factor=3")
    settings = make_method(load_config(["+exp=demo", *custom])).settings
    assert (settings.factor, settings.margin) == (3, 0.5)


@pytest.mark.parametrize(
    ("arguments", "preset"),
    [
        ("cifar100_der seed=4 runtime=plain", "cifar100_der split=10-10"),
        ("imagenet1k_der method=lucir split=500-20", "imagenet1k_lucir split=500-20"),
        ("cifar100_simplecil", "cifar100_simplecil split=5-5"),
        ("cifar100_der train.later.lr=0.2", None),
        ("imagenet100_der scenario.base=50", None),  # the published split has another stem
        ("demo", None),
    ],
)
def test_settings_are_matched_with_the_published_preset_that_they_equal(arguments, preset):
    assert matching_preset(learning_settings(asdict(load_config(f"+exp={arguments}".split())))) == preset
