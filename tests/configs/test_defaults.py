"""A default follows the user's other choices, and a value that the user has set is kept or refused."""

from dataclasses import asdict

import pytest

from cpns.configs.compose import load_config
from cpns.configs.errors import UserError
from cpns.configs.published import matching_preset
from cpns.configs.schema import learning_settings
from cpns.configs.stored import restore_config
from cpns.engine.runs.changes import changed_settings

TIMM = "model: {backbone: timm/resnet18.a1_in1k}"


@pytest.fixture
def own(tmp_path):
    def own(text, *overrides):
        """Load a preset of the user's that lies two files deep."""
        (tmp_path / "exp").mkdir(exist_ok=True)
        (tmp_path / "exp/inner.yaml").write_text(text)
        (tmp_path / "exp/mine.yaml").write_text("defaults: [inner]\nseed: 5")
        return load_config(["+exp=mine", *overrides], tmp_path)

    return own


def config(arguments):
    return load_config(f"+exp={arguments}".split())


@pytest.mark.parametrize(
    ("arguments", "flip"),
    [
        ("folder data.root=x", False),
        ("cifar100_tagfex dataset=folder data.root=x", False),
        ("cifar100_der data.dataset=folder data.root=x", False),
        ("imagenet100_foster data.root=list.csv", False),
        ("cifar100_strong data._target_=lab.Mine", False),
        ("cub200_der dataset=custom data._target_=lab.Mine", False),
        ("folder data.root=x augment.flip=true", True),
        ("folder data.root=x augment={flip:true}", True),
        ("cifar100_der data.root=x", True),
    ],
)
def test_a_users_photos_are_mirrored_only_on_request(arguments, flip):
    assert config(arguments).augment.flip is flip


def test_ones_own_preset_and_a_stored_run_keep_their_mirroring(own):
    assert not own("defaults: [folder]", "data.root=x").augment.flip
    assert (asked := own("defaults: [folder]\naugment: {flip: true}", "data.root=x")).augment.flip
    assert restore_config(asdict(asked)).augment.flip


@pytest.mark.parametrize(
    ("arguments", "first", "later"),
    [
        ("cifar100_der train.later.epochs=34", [60, 120, 170], [16, 24, 30]),
        ("cifar100_der train.first.epochs=400", [120, 240, 340], [80, 120, 150]),
        ("cifar100_lucir train.later={epochs:40}", [80, 120], [20, 30]),
        ("cifar100_mini train.later.epochs=5", [6, 8], [3, 4]),
        ("cifar100_der train.later.epochs=34 train.later.milestones=[5,33]", [60, 120, 170], [5, 33]),
    ],
)
def test_milestones_scale_with_the_epochs_unless_they_are_set(arguments, first, later):
    train = config(arguments).train
    assert (train.first.milestones, train.later.milestones) == (first, later)


def test_milestones_scale_in_ones_own_preset_too(own):
    shorter = "defaults: [cifar100_lucir]\ntrain: {later: {epochs: 40%s}}"
    assert own(shorter % "").train.later.milestones == [20, 30]
    assert own(shorter % "", "train.later.epochs=8").train.later.milestones == [4, 6]
    assert own(shorter % ", milestones: [7]", "train.later.epochs=8").train.later.milestones == [7]
    with pytest.raises(UserError, match=r"train.later.milestones is \[80, 120\]"):
        own(shorter % ", milestones: [80, 120]")


def test_stages_on_the_later_schedule_keep_their_share_unless_they_are_set():
    shorter = config("cifar100_foster_cpns train.later.epochs=17")
    assert (shorter.method.compression_epochs, shorter.plugin.intra_epochs) == (13, 10)
    plugin = config("cifar100_small plugin=cpns train.later.epochs=32 plugin.intra_epochs=5").plugin
    assert (plugin.intra_epochs, plugin.joint_epochs) == (5, 24)
    assert config("demo method=foster train.later.epochs=7").method.compression_epochs == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cifar100_der train.first.milestones=[100,200]", "must be below train.first.epochs, which is 200"),
        ("cifar100_bic method.correction.decay=step method.correction.milestones=[300]", "which is 200"),
        ("demo train.later.decay=step", "needs train.later.milestones"),
    ],
)
def test_a_rate_that_would_never_fall_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        config(arguments)


def test_a_mean_of_ones_own_is_kept_even_if_it_is_a_datasets(own):
    imagenet = [0.485, 0.456, 0.406]
    augment = own(f"defaults: [imagenet100_der]\n{TIMM}\naugment: {{mean: {imagenet}}}").augment
    assert (augment.mean, augment.std) == (imagenet, None)
    assert own(f"defaults: [imagenet100_der]\n{TIMM}").augment.mean is None  # the backbone's


@pytest.mark.parametrize(
    "arguments", ["imagenet1k_ranpac", "imagenet100_simplecil", "imagenet1k_der method=ncm"]
)
def test_no_preset_learns_imagenet_on_a_backbone_that_has_learnt_it(arguments):
    with pytest.raises(UserError, match="trained on the classes of imagenet"):
        config(arguments)


def test_a_backbone_of_ones_own_choice_on_imagenet_is_no_published_recipe():
    chosen = config("imagenet100_der method=ranpac model.backbone=timm/vit_base_patch16_224.augreg_in21k")
    assert matching_preset(learning_settings(asdict(chosen))) is None


def test_synchronised_batchnorm_is_a_change_of_method():
    plain, synchronised = (asdict(config(f"demo runtime.sync_batchnorm={on}")) for on in ("false", "true"))
    assert list(changed_settings(plain, synchronised)) == ["runtime.sync_batchnorm"]


@pytest.mark.parametrize("name", ["${x}", "a${", "$a$", "<b>x</b>", '6"', "a_b%", "=1+1", "it's\\"])
def test_a_name_stays_text(name):
    found = load_config(["+exp=demo", f"run.name={name}", f"run.dir=runs/{name}"]).run
    assert (found.name, found.dir) == (name, f"runs/{name}")


def test_a_name_can_still_refer_to_a_setting():
    found = load_config(["+exp=demo", "run.name=${x} ${seed} ${plugin.lam}", "scenario.classes=['${x}',b]"])
    assert (found.run.name, found.scenario.classes) == ("${x} 1 2.0", ["${x}", "b"])


def test_a_tilde_that_is_no_user_is_part_of_the_name():
    assert config("folder data.root=~photos").data.root == "~photos"
