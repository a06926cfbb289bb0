"""Backbones from timm, at any size and with their own preprocessing."""

import pytest
import torch

from cpns.engine import load
from cpns.engine.methods.der import Der
from cpns.engine.models.pretrained import unstride_narrow_convolutions
from cpns.engine.storage.run_folder import RunFolder
from folders import command, learn, write_classes
from support import assert_same_run, checkpoint_of

timm = pytest.importorskip("timm")
FAMILIES = [
    *("resnet10t", "efficientnet_b0", "mobilenetv2_035", "mobilenetv3_small_050", "mobilenetv4_conv_small"),
    *("regnetx_002", "densenet121", "convnext_atto", "ghostnet_050", "rexnet_100", "repvgg_a0", "dla46_c"),
    *("hrnet_w18_small", "cs3darknet_focus_s", "nf_regnet_b0", "resnest14d", "ese_vovnet19b_slim_dw"),
    *("vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224", "swin_tiny_patch4_window7_224"),
    *("swinv2_cr_tiny_224", "vit_tiny_r_s16_p8_224", "maxvit_pico_rw_256", "coatnet_pico_rw_224"),
    *("mobilevit_xxs", "levit_128s", "pit_ti_224", "pvt_v2_b0", "poolformer_s12", "mixer_s32_224"),
    *(
        "xcit_nano_12_p16_224",
        "convit_tiny",
        "edgenext_xx_small",
        "tiny_vit_5m_224",
        "eva02_tiny_patch14_224",
    ),
]
HALF = [0.5] * 3


@pytest.fixture
def data(tmp_path):
    return write_classes(tmp_path / "data", count=3)


@pytest.fixture
def hub(monkeypatch):
    """In place of a download, every weight becomes 0.01."""
    real = timm.create_model

    def create(name, pretrained=False, **options):
        model = real(name, False, **options)
        for parameter in model.parameters() if pretrained else ():
            torch.nn.init.constant_(parameter, 0.01)
        return model

    monkeypatch.setattr(timm, "create_model", create)


def train_predict_export(data, run, name, size, export):
    settings = (f"model.backbone=timm/{name}", "model.pretrained=false", f"data.image_size={size}")
    assert learn(data, run, *settings, "train.max_steps=1", "eval.batch_size=4") == 0
    assert command("predict", run, data / "ant") == 0
    assert not export or command("export", run, "--out", run / "model.onnx") == 0


@pytest.mark.parametrize("name", ["test_efficientnet", "vit_tiny_patch16_224"])
@pytest.mark.sampled(2)
def test_a_convolutional_network_and_a_vit_train_at_another_size(data, tmp_path, name):
    train_predict_export(data, tmp_path / "run", name, 48, export=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_of_each_family_trains_predicts_and_exports(tmp_path, name):
    data = write_classes(tmp_path / "data", ["ant", "bee"], count=3)
    train_predict_export(data, tmp_path / "run", name, 96, export=True)
    extractor = load(tmp_path / "run").extractors[0].train().requires_grad_(True)
    extractor(torch.randn(2, 3, 96, 96)).sum().backward()
    assert all(weight.grad is not None for weight in extractor.parameters())  # or DDP would refuse it


def test_a_size_that_a_backbone_cannot_take_is_named(data, tmp_path, capsys):
    assert learn(data, tmp_path / "run", "model.backbone=timm/test_vit", "data.image_size=5") == 1
    assert "data.image_size=160" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "mean"), [((), HALF), (("augment.mean=[0.485,0.456,0.406]",), [0.485, 0.456, 0.406])]
)
@pytest.mark.sampled(2)
def test_a_backbone_brings_its_mean_unless_the_user_does(data, tmp_path, hub, settings, mean):
    assert (
        learn(data, tmp_path / "run", "model.backbone=timm/test_vit", "data.image_size=160", *settings) == 0
    )
    policy = load(tmp_path / "run").policy
    assert (list(policy.mean), list(policy.std)) == (mean, HALF)


@pytest.mark.slow
def test_a_run_that_began_with_another_mean_keeps_it(data, tmp_path, hub):
    run, settings = tmp_path / "run", ("model.backbone=timm/test_vit", "data.image_size=160")
    assert learn(data, run, *settings, "scenario.max_tasks=1") == 0
    stored = checkpoint_of(run)
    stored["config"]["augment"]["mean"] = [0.485, 0.456, 0.406]  # as the first release had it
    RunFolder(run).write_checkpoint(stored)
    (run / "config.yaml").unlink()
    assert learn(data, run, *settings) == 0
    assert load(run).policy.mean == (0.485, 0.456, 0.406)


@pytest.mark.slow
def test_an_extractor_made_after_a_resume_is_pretrained(data, tmp_path, hub, monkeypatch):
    real = Der.grow

    def grow(method, task):
        real(method, task)
        method.extractors[-1] = method.recipe.new_extractor()

    monkeypatch.setattr(Der, "grow", grow)
    backbone = "model.backbone=timm/test_resnet"
    assert learn(data, tmp_path / "whole", backbone) == 0
    assert learn(data, tmp_path / "run", backbone, "scenario.max_tasks=1") == 0
    assert learn(data, tmp_path / "run", backbone) == 0
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_skipping_pixels_first_leaves_a_strided_convolution_as_it_was():
    conv, images = torch.nn.Conv2d(3, 4, 1, stride=(2, 3)), torch.randn(2, 3, 9, 10)
    expected = conv(images)
    unstride_narrow_convolutions(conv)
    assert conv.stride == (1, 1)
    torch.testing.assert_close(conv(images), expected)
