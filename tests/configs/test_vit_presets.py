"""The presets on a pretrained ViT against their authors' settings, and the datasets that they add."""

import pytest

from cpns.configs.compose import load_config
from cpns.configs.errors import UserError
from cpns.configs.methods import METHODS
from cpns.configs.presets import PUBLISHED
from cpns.pipelines.datasets.base import load_dataset
from support import ON_A_VIT

# The classes of a task, the batch, the epochs, the rate and the weight decay.
RECIPES = {
    "cifar100_aper": (5, 48, 20, 0.01, 5e-4),
    "imagenet_r_aper": (20, 24, 20, 0.05, 5e-3),
    "cifar100_ease": (5, 48, 20, 0.025, 5e-4),
    "cub200_ease": (10, 32, 20, 0.008, 5e-4),
    "imagenet_r_ease": (20, 16, 20, 0.05, 5e-3),
    "imagenet_a_ease": (20, 32, 20, 0.05, 5e-3),
    "cifar100_l2p": (5, 16, 5, 0.001875, 0),
    "imagenet_r_l2p": (20, 32, 10, 0.001875, 0),
    "cifar100_coda_prompt": (5, 128, 20, 0.001, 0),
    "imagenet_r_coda_prompt": (20, 128, 50, 0.001, 0),
    "cifar100_ranpac_adapter": (10, 48, 20, 0.01, 5e-4),
    "cub200_ranpac_adapter": (20, 48, 20, 0.01, 5e-4),
    "imagenet_a_der_adapter_cpns": (20, 48, 20, 0.01, 5e-4),
}
OPTIMISERS = {"l2p": ("adam", "constant"), "coda_prompt": ("adam", "quarter_cosine")}


@pytest.mark.parametrize("preset", RECIPES)
def test_a_preset_has_its_authors_recipe(preset):
    config = load_config([f"+exp={preset}"])
    train, first, name = config.train, config.train.first, config.method.name
    found = config.scenario.increment, train.batch_size, first.epochs, first.lr, first.weight_decay
    assert found == RECIPES[preset] and config.scenario.base is None
    assert (first.optimizer, first.decay) == OPTIMISERS.get(name, ("sgd", "cosine"))
    assert name == "aper" or train.later == first
    tuned_on_imagenet = "_ft_in1k" if preset == "cub200_ranpac_adapter" else ""
    assert config.model.backbone == f"timm/vit_base_patch16_224.augreg_in21k{tuned_on_imagenet}"
    assert (config.data.image_size, config.augment.mean, config.augment.brightness) == (224, [0, 0, 0], 0)
    assert not getattr(config.method, "normalize", False)
    if name == "coda_prompt":
        classes = 100 if config.data.dataset == "cifar100" else 200
        assert config.method.components * classes // config.scenario.increment == 100


def test_no_preset_pairs_a_backbone_with_the_classes_that_it_was_trained_on():
    pairs = {(dataset, METHODS[method].weights) for dataset, method, _ in PUBLISHED.values()}
    assert not pairs & {("imagenet100", "pretrained"), ("imagenet1k", "pretrained")}
    for preset in ("imagenet100_ease", "imagenet1k_ranpac"):
        with pytest.raises(UserError, match="trained on"):
            load_config([f"+exp={preset}"])
    with pytest.raises(UserError, match="imagenet100_der dataset=imagenet_r"):
        load_config(["+exp=imagenet_r_der"])


@pytest.mark.parametrize("method", [*ON_A_VIT, "finetune"])
def test_the_proxy_gives_every_method_the_same_backbone_images_and_steps(method):
    config, usual = (load_config(["+exp=cifar100_vit", f"method={name}"]) for name in (method, "simplecil"))
    for part in ("data", "augment", "scenario", "model"):
        assert getattr(config, part) == getattr(usual, part)
    assert config.train.first.epochs == config.train.later.epochs == 5


@pytest.mark.parametrize("name", ["imagenet_r", "imagenet_a"])
def test_imagenet_r_and_a_are_read_in_the_papers_split_and_no_other(tmp_path, name):
    unpacked = tmp_path / name.replace("_", "-")
    for path in ("train/n02/b.jpg", "train/n01/a 1.jpg", "train/n01/c.jpg", "test/n02/d.jpg"):
        (unpacked / path).parent.mkdir(parents=True, exist_ok=True)
        (unpacked / path).touch()
    for root in (tmp_path, unpacked):
        dataset = load_dataset(name, root)
        assert dataset.class_names == ["n01", "n02"]
        assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([0, 0, 1], [1])
    with pytest.raises(UserError, match="original release has no split"):
        load_dataset(name, unpacked / "train")


@pytest.mark.parametrize("method", ["aper", "l2p", "coda_prompt"])
def test_on_ones_own_photos_a_method_has_its_papers_schedule(method):
    own = load_config(["+exp=photos", "data.root=DIR", f"method={method}"])
    assert own.train.first == load_config([f"+exp=cifar100_{method}"]).train.first
