"""A finished run needs no source of its timm backbone, and running out of memory is named as such."""

import json
import shutil

import pytest
import torch
from PIL import Image

from cpns.engine import api, load
from cpns.engine.models import pretrained
from cpns.engine.models.frozen import FrozenStack
from cpns.engine.storage.run_folder import RunFolder
from frozen import HERE, train_on, write_photos
from support import checkpoint_of

timm = pytest.importorskip("timm")
VIT = ("model.backbone=timm/test_vit", "model.pretrained=false")


def save_weights(folder):
    """A ViT that differs from the registry's in its arguments, its classes and its mean."""
    arguments = {"depth": 2, "embed_dim": 32, "img_size": 32}
    model = timm.create_model("test_vit", num_classes=7, **arguments).eval()
    model.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "input_size": (3, 32, 32)}
    timm.models.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return model


def forget_sources():
    pretrained._pretraining.cache_clear()
    pretrained._working_build.cache_clear()


@pytest.mark.parametrize(
    ("source", "method"), [("local-dir", "ncm"), ("hf-hub", "ncm"), ("local-dir", "der")]
)
def test_a_finished_run_is_used_and_added_to_without_its_source(tmp_path, monkeypatch, source, method):
    weights, run = tmp_path / "private/weights", tmp_path / "run"
    original, data = save_weights(weights), write_photos(tmp_path / "data", "ant bee", range(6))
    monkeypatch.setattr("timm.models._hub.download_from_hf", lambda _, name, **__: str(weights / name))
    monkeypatch.setattr("timm.models._hub.hf_hub_download", lambda *_, filename, **__: weights / filename)
    settings = [f"model.backbone=timm/{source}:{weights if source == 'local-dir' else 'someone/tiny'}"]
    if method == "der":
        settings += ["+exp=folder", f"data.root={data}", f"run.dir={run}", "train.max_steps=1", *HERE]
        api.train(*settings, "data.image_size=32", "train.min_steps=0")
    else:
        train_on(data, run, *settings, "data.image_size=32", "method=ncm")
    before = api.predict(run, data)
    shutil.rmtree(weights)
    forget_sources()

    assert api.predict(run, data) == before
    assert "private" not in checkpoint_of(run)["config"]["model"]["architecture"]
    api.add(run, write_photos(tmp_path / "more", "cat", range(6)), tmp_path / "next", *HERE)
    model = load(tmp_path / "next")
    assert model.classes == ["ant", "bee", "cat"] and model.policy.mean == (0.1, 0.2, 0.3)
    if method == "ncm":
        images = model.preprocess(Image.open(data / "ant/0.png"))[None]
        expected = original.forward_head(original.forward_features(images), pre_logits=True)
        torch.testing.assert_close(model.features(images), expected)


def test_a_stored_architecture_cannot_name_a_file_to_load(tmp_path, monkeypatch):
    train_on(write_photos(tmp_path / "data", "ant bee", range(4)), tmp_path / "run", *VIT, "method=ncm")
    stored, file, opened = checkpoint_of(tmp_path / "run"), tmp_path / "weights.pt", []
    file.touch()
    monkeypatch.setattr("timm.models._factory.load_checkpoint", lambda *given: opened.append(given))
    for architecture in (
        {"name": "test_vit", "arguments": {"checkpoint_path": str(file)}},
        {
            "name": "test_vit",
            "arguments": {"pretrained": True, "pretrained_cfg_overlay": {"file": str(file)}},
        },
        {"name": f"local-dir:{tmp_path}", "arguments": {}},
    ):
        stored["config"]["model"]["architecture"] = json.dumps(architecture)
        RunFolder(tmp_path / "run").write_checkpoint(stored)
        with pytest.raises(api.UserError, match="Cannot get the backbone"):
            load(tmp_path / "run")
    assert not opened


def exhaust_memory(*_):
    return torch.empty(2**60, dtype=torch.uint8)


def test_out_of_memory_in_the_trial_of_a_backbone_is_not_blamed_on_what_it_takes(tmp_path, monkeypatch):
    forget_sources()
    monkeypatch.setattr(timm.models.VisionTransformer, "forward", exhaust_memory)
    with pytest.raises(api.UserError, match=r"Out of memory.* of 16 pixels\. Lower data\.image_size"):
        train_on(write_photos(tmp_path / "data", "ant bee", range(4)), tmp_path / "run", *VIT)


def test_out_of_memory_in_the_frozen_pass_names_its_batch_size(tmp_path, monkeypatch):
    monkeypatch.setattr(FrozenStack, "__call__", exhaust_memory)
    with pytest.raises(api.UserError, match=r"Out of memory.*eval\.batch_size, which is 8") as raised:
        train_on(write_photos(tmp_path / "data", "ant bee", range(4)), tmp_path / "run")
    assert "train.batch_size" not in str(raised.value)
