"""A fast path with a planted fault is given up, and one that only rounds otherwise is kept."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from cpns.configs.errors import UserError
from cpns.engine.models import frozen, fused
from cpns.engine.models.backbones import Extractor, build_extractor
from cpns.engine.runs import setup
from cpns.engine.runtime import choices
from cpns.engine.runtime.compiled import CompiledForward
from cpns.engine.runtime.self_check import check_fast_paths
from support import CPU, GPU, assert_same_run, random_images, tiny_config, train, write_class_folders

SHORT = ("scenario.max_tasks=2", "run.keep_images=false")
DER = (*SHORT, "method=der", "plugin=none")
RESNET18 = ("model.backbone=resnet18", "model.stem=standard")
NETWORKS = {"convnet": (), "resnet18": RESNET18, "resnet32": ("model.backbone=resnet32",)}
ON_EITHER = pytest.mark.parametrize(
    "ranks", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=["cpu", "gpu"]
)
NO_COMPILER = Mock(side_effect=RuntimeError("Failed to find C compiler"))


def checked_runtime(monkeypatch, ranks, *settings):
    """The runtime after its start-up checks. On a CPU, cuDNN's two calls have stand-ins that round once."""

    def add_relu(x, weight, shortcut, alpha, bias, *geometry):
        sums = nn.functional.conv2d(x.float(), weight.float(), bias.float(), *geometry)
        return (sums + alpha * shortcut).relu().to(x.dtype)

    config = tiny_config("plugin=none", "data.image_size=32", *settings)
    runtime = choices.resolve_runtime(config, ranks, lambda: 0)
    if ranks is CPU:
        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
        monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda x, w, *rest: add_relu(x, w, 0, 1, *rest))
        runtime.fuse_frozen = runtime.join_stems = True
    check_fast_paths(config, runtime, "torchvision")
    return runtime


@ON_EITHER
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("network", NETWORKS)
def test_rounding_switches_nothing_off_and_no_generator_moves(monkeypatch, ranks, precision, network):
    before = torch.get_rng_state()
    assert not checked_runtime(
        monkeypatch, ranks, *NETWORKS[network], f"runtime.precision={precision}"
    ).given_up
    assert torch.equal(before, torch.get_rng_state())


def fold_without_the_mean(monkeypatch):
    fold = frozen.fuse_conv_bn_eval
    monkeypatch.setattr(
        frozen, "fuse_conv_bn_eval", lambda c, norm: (norm.running_mean.zero_(), fold(c, norm))[1]
    )


def weaken_the_shortcuts(monkeypatch):
    monkeypatch.setattr(fused._Block, "forward", lambda b, x: b.outer(b.inner(x), 0.97 * b.shortcut(x)))


def lack_a_cudnn_engine(monkeypatch):
    monkeypatch.setattr(
        fused._ConvRelu, "forward", Mock(side_effect=RuntimeError("unable to find an engine"))
    )


def swap_the_stems(monkeypatch):
    pool = fused.pool_stems
    monkeypatch.setattr(fused, "pool_stems", lambda *given: pool(*given)[::-1])


def shift_the_stems_by_a_pixel(monkeypatch):
    block = fused.blocked_images
    monkeypatch.setattr(fused, "blocked_images", lambda images: block(images.roll(1, 3)))


@ON_EITHER
@pytest.mark.parametrize(
    ("plant", "path", "kept"),
    [
        (fold_without_the_mean, "fold_batchnorm", 0),
        (weaken_the_shortcuts, "fuse_frozen", 1),
        (lack_a_cudnn_engine, "fuse_frozen", 1),
        (swap_the_stems, "join_stems", 2),
        (shift_the_stems_by_a_pixel, "join_stems", 2),
    ],
)
@pytest.mark.falls_back
def test_only_the_faulty_frozen_path_is_given_up_and_the_rest_is_right(monkeypatch, ranks, plant, path, kept):
    plant(monkeypatch)
    runtime = checked_runtime(monkeypatch, ranks, *RESNET18, "runtime.precision=bf16")
    assert list(runtime.given_up) == [path]
    assert runtime.fold_batchnorm + runtime.fuse_frozen + runtime.join_stems == kept
    extractors = [build_extractor(tiny_config(*RESNET18).model).to(ranks.device).eval() for _ in range(2)]
    images = torch.randn(2, 3, 32, 32).to(ranks.device)
    for found, extractor in zip(runtime.freeze(extractors)(images), extractors, strict=True):
        expected = extractor(images).mean((2, 3))
        assert (found - expected).norm() < 0.03 * expected.norm()


def test_a_run_with_a_wrong_fold_equals_one_that_never_folds(tmp_path, monkeypatch, caplog):
    train(tmp_path / "plain", *DER, "runtime.fold_batchnorm=false")
    fold_without_the_mean(monkeypatch)
    assert train(tmp_path / "auto", *DER)["runtime"]["fold_batchnorm"] is False
    assert "fold_batchnorm=false" in caplog.text and "features are off by" in caplog.text
    assert_same_run(tmp_path / "auto", tmp_path / "plain")


def test_a_loss_kernel_that_fails_is_given_up_unless_it_was_named(tmp_path, monkeypatch, caplog):
    train(tmp_path / "plain", *SHORT)
    monkeypatch.setattr(choices, "_loss_kernel", lambda *_: ("triton", ""))
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", NO_COMPILER)
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", NO_COMPILER)
    assert train(tmp_path / "auto", *SHORT)["runtime"]["kernel"] == "torch"
    assert "goes on with kernel=torch" in caplog.text
    assert_same_run(tmp_path / "auto", tmp_path / "plain")
    with pytest.raises(UserError, match=r"runtime.kernels=triton cannot run"):
        train(tmp_path / "named", *SHORT, "runtime.kernels=triton")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("path", "launcher"),
    [("augment_kernel", "augment.op.augment_triton"), ("pool_kernel", "max_pool.op.pool_stems_triton")],
)
@pytest.mark.falls_back
def test_an_image_kernel_that_is_wrong_is_given_up_alone(tmp_path, monkeypatch, path, launcher):
    module, _, name = f"cpns.kernels.{launcher}".rpartition(".")
    launch = getattr(pytest.importorskip(module), name)
    monkeypatch.setattr(f"{module}.{name}", faulty := Mock(side_effect=lambda *given: launch(*given) + 1))
    settings = (*DER, *RESNET18, "train.max_steps=1", "train.batch_size=4")
    used = train(tmp_path / "auto", *settings, ranks=GPU)["runtime"]
    assert list(used["given_up"]) == [path] and used["fuse_frozen"]
    assert faulty.call_count == 1  # the check's
    with pytest.raises(UserError, match=r"runtime.kernels=triton cannot run: .* disagrees"):
        train(tmp_path / "named", *settings, "runtime.kernels=triton", ranks=GPU)


@pytest.mark.parametrize("fault", ["fails", "swaps the colours"])
def test_a_faulty_dali_gives_way_to_pillow_unless_it_was_named(tmp_path, monkeypatch, caplog, fault):
    pytest.importorskip("nvidia.dali")
    from cpns.pipelines.loaders.dali import DaliLoader

    settings = (*DER, *write_class_folders(tmp_path / "data", [4] * 8, test_count=1))
    train(tmp_path / "plain", *settings, "data.loader=torchvision")
    monkeypatch.setattr(setup, "choose_loader", lambda *_: ("dali", ""))  # as `auto` does on a GPU
    edit = DaliLoader._edit
    if fault == "fails":
        monkeypatch.setattr(DaliLoader, "_run", Mock(side_effect=RuntimeError("nvJPEG is missing")))
    else:
        monkeypatch.setattr(DaliLoader, "_edit", lambda *given: edit(*given).flip(1))
    assert train(tmp_path / "auto", *settings)["runtime"]["loader"] == "torchvision"
    assert ("nvJPEG is missing" if fault == "fails" else "differs from Pillow's") in caplog.text
    assert_same_run(tmp_path / "auto", tmp_path / "plain")
    with pytest.raises(UserError, match=r"data.loader=dali cannot run"):
        train(tmp_path / "named", *settings, "data.loader=dali")


def fails(call, extractor, images):
    NO_COMPILER()


def wrong_features(call, extractor, images):
    return call(extractor, images.flip(3))


def wrong_when_frozen(call, extractor, images):
    return call(extractor, images) * (1 if extractor.training else 1.1)


def wrong_gradients(call, extractor, images):
    features = call(extractor, images)
    return features.detach() + 0.3 * (features - features.detach())


def stale_statistics(call, extractor, images):
    buffers = {name: buffer.clone() for name, buffer in extractor.named_buffers()}
    return torch.func.functional_call(extractor, buffers, images)


def compile_as(monkeypatch, compiled):
    monkeypatch.setattr(torch, "compile", lambda call, **_: partial(compiled, call))
    monkeypatch.setattr(choices, "_compile", lambda *_: (True, ""))


@pytest.mark.parametrize(
    "compiled", [fails, wrong_features, wrong_when_frozen, wrong_gradients, stale_statistics]
)
def test_a_faulty_compiler_is_given_up_unless_it_was_named(tmp_path, monkeypatch, caplog, compiled):
    settings = (*DER, "runtime.precision=bf16")
    train(tmp_path / "plain", *settings)
    compile_as(monkeypatch, compiled)
    assert train(tmp_path / "auto", *settings)["runtime"]["compile"] is False
    assert "goes on with compile=false" in caplog.text
    assert_same_run(tmp_path / "auto", tmp_path / "plain")
    with pytest.raises(UserError, match=r"runtime.compile=true cannot run"):
        train(tmp_path / "named", *settings, "runtime.compile=true")


def test_checking_a_sound_compiler_changes_no_result(tmp_path, monkeypatch):
    train(tmp_path / "plain", *SHORT, "runtime.steps_ahead=2")
    compile_as(monkeypatch, lambda call, *given: call(*given))
    assert train(tmp_path / "auto", *SHORT, "runtime.steps_ahead=2")["runtime"]["compile"] is True
    assert_same_run(tmp_path / "auto", tmp_path / "plain")


def test_dropout_neither_fails_the_check_nor_is_drawn_otherwise_for_it(monkeypatch):
    compile_as(monkeypatch, lambda call, *given: call(*given))
    extractor, images = Extractor([nn.Conv2d(3, 4, 3), nn.Dropout(0.001)], 4), random_images(4)
    for seed in range(20):
        forward = CompiledForward()
        torch.manual_seed(seed)
        found = forward(extractor, images)
        torch.manual_seed(seed)
        assert torch.equal(found, extractor(images)) and not forward.failure


@pytest.mark.slow
def test_a_run_goes_on_when_the_real_compiler_cannot_build(tmp_path, monkeypatch):
    monkeypatch.setattr(choices, "_compile", lambda *_: (True, ""))
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "none"),), "force_disable_caches": True}):
        used = train(tmp_path / "run", *DER)["runtime"]
    assert used["compile"] is False and "compiler" in used["given_up"]["compile"]
