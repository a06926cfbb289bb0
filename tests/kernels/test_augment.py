"""`augment` against Pillow. Every comparison is exact, down to the bits of the normalised floats."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

from cpns.kernels.augment import reference as augment_torch
from cpns.kernels.augment.api import MAX_SIDE, augment
from cpns.kernels.augment.params import AugmentParams, Op

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MEAN, STD = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
GREY = (128, 128, 128)

SIGNED_LEVELS = np.arange(-9, 10)
ENHANCERS = {
    Op.COLOR: ImageEnhance.Color,
    Op.CONTRAST: ImageEnhance.Contrast,
    Op.SHARPNESS: ImageEnhance.Sharpness,
    Op.BRIGHTNESS: ImageEnhance.Brightness,
}
POLICY_STRENGTHS = {
    **dict.fromkeys([Op.NONE, Op.AUTOCONTRAST, Op.EQUALIZE, Op.INVERT], np.zeros(1)),
    **dict.fromkeys([Op.SHEAR_X, Op.SHEAR_Y], 0.3 * SIGNED_LEVELS / 9),
    **dict.fromkeys([Op.TRANSLATE_X, Op.TRANSLATE_Y], 150 / 331 * SIGNED_LEVELS / 9),
    **dict.fromkeys(ENHANCERS, 1 + 0.1 * SIGNED_LEVELS),
    Op.ROTATE: 30 * SIGNED_LEVELS / 9,
    Op.POSTERIZE: np.arange(4, 9),
    Op.SOLARIZE: np.linspace(256, 0, 10),
}

both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])
every_op = pytest.mark.parametrize("op", list(Op), ids=lambda op: op.name)


def is_interpreted(backend):
    """The interpreter is slow, so some tests give it a sample of what they give a GPU."""
    return backend == "triton" and DEVICE.type == "cpu"


def pillow_op(image, op, strength):
    def affine(matrix, resample):
        return image.transform(image.size, Image.Transform.AFFINE, matrix, resample, fillcolor=GREY)

    if op in ENHANCERS:
        return ENHANCERS[op](image).enhance(strength)
    return {
        Op.NONE: lambda: image,
        Op.SHEAR_X: lambda: affine((1, strength, 0, 0, 1, 0), Image.Resampling.BICUBIC),
        Op.SHEAR_Y: lambda: affine((1, 0, 0, strength, 1, 0), Image.Resampling.BICUBIC),
        Op.TRANSLATE_X: lambda: affine((1, 0, strength * image.width, 0, 1, 0), Image.Resampling.NEAREST),
        Op.TRANSLATE_Y: lambda: affine((1, 0, 0, 0, 1, strength * image.height), Image.Resampling.NEAREST),
        Op.ROTATE: lambda: image.rotate(strength, fillcolor=GREY),
        Op.POSTERIZE: lambda: ImageOps.posterize(image, int(strength)),
        Op.SOLARIZE: lambda: ImageOps.solarize(image, strength),
        Op.AUTOCONTRAST: lambda: ImageOps.autocontrast(image),
        Op.EQUALIZE: lambda: ImageOps.equalize(image),
        Op.INVERT: lambda: ImageOps.invert(image),
    }[op]()


def pillow_view(pixels, params, view):
    image = Image.fromarray(pixels)
    top, left = params.shift[view].tolist()
    canvas = Image.new("RGB", image.size, (params.fill,) * 3)
    canvas.paste(image, (-left, -top))
    image = canvas
    if params.flip[view]:
        image = ImageOps.mirror(image)
    image = ImageEnhance.Brightness(image).enhance(params.brightness[view])
    for op, strength in zip(params.ops[view].tolist(), params.strengths[view].tolist(), strict=True):
        image = pillow_op(image, op, strength)
    result = np.array(image)
    top, left, bottom, right = params.cutout[view].clip(0)
    result[top:bottom, left:right] = 0
    return result


def normalised(images):
    scaled = torch.from_numpy(images).float() / 255
    return ((scaled - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


def assert_matches_pillow(images, rows, params, backend):
    pixels = torch.tensor(images, device=DEVICE)
    actual = augment(pixels, rows, params, MEAN, STD, backend=backend).cpu()
    expected = normalised(np.stack([pillow_view(images[row], params, view) for view, row in enumerate(rows)]))
    wrong = (actual != expected).flatten(1).any(1).numpy()
    assert not wrong.any(), (
        f"rows {rows[wrong]}, ops {params.ops[wrong]}, strengths {params.strengths[wrong]}"
    )
    assert np.array_equal(pixels.cpu().numpy(), images)


def sample_images(height, width):
    """Noise, smooth waves, low contrast, a constant, black and white, and a few specks on white."""
    rng = np.random.default_rng(0)
    shape = (height, width, 3)
    y, x, channel = np.indices(shape)
    images = [
        rng.integers(0, 256, shape),
        120 + 100 * np.sin(x / 7 + y / 11 + channel),
        rng.integers((100, 3, 230), (108, 29, 256), shape),
        np.broadcast_to((0, 77, 255), shape),
        255 * rng.integers(0, 2, shape),
        np.where(rng.random(shape) < 0.05, 40, 255),
    ]
    return np.stack(images).astype(np.uint8)


def no_edits(views):
    return AugmentParams(
        shift=np.zeros((views, 2), np.int64),
        flip=np.zeros(views, bool),
        brightness=np.ones(views),
        ops=np.zeros((views, 2), np.int64),
        strengths=np.zeros((views, 2)),
        cutout=np.zeros((views, 4), np.int64),
    )


def single_op(op, strengths):
    params = no_edits(len(strengths))
    params.ops[:, 0] = op
    params.strengths[:, 0] = strengths
    return params


def random_edits(ops, height, width):
    rng = np.random.default_rng(1)
    views = len(ops)
    centre = rng.integers(0, (height, width), (views, 2))
    reach = np.array([height, width]) // 4
    return AugmentParams(
        shift=rng.integers(-4, 5, (views, 2)),
        flip=rng.random(views) < 0.5,
        brightness=rng.uniform(1 - 63 / 255, 1 + 63 / 255, views),
        ops=ops,
        strengths=np.array([[rng.choice(POLICY_STRENGTHS[op]) for op in pair] for pair in ops], float),
        cutout=np.hstack([centre - reach, centre + reach]),
        fill=121,
    )


def assert_op_matches_pillow(images, op, strengths, backend):
    rows = np.repeat(np.arange(len(images)), len(strengths))
    assert_matches_pillow(images, rows, single_op(op, np.tile(strengths, len(images))), backend)


@every_op
@pytest.mark.parametrize("size", [(8, 8), (32, 32), (19, 45)], ids=str)
def test_torch_op_at_every_strength_on_every_image(op, size):
    assert_op_matches_pillow(sample_images(*size), op, POLICY_STRENGTHS[op], "torch")


@every_op
def test_triton_op_on_every_image(op):
    images = sample_images(17, 31)
    strengths = np.random.default_rng(op).permutation(POLICY_STRENGTHS[op])
    params = single_op(op, np.resize(strengths, len(images)))
    assert_matches_pillow(images, np.arange(len(images)), params, "triton")


@pytest.mark.slow
@every_op
def test_triton_op_at_every_strength_at_cifar_size(op):
    images = sample_images(32, 32)[: 1 if is_interpreted("triton") else None]
    assert_op_matches_pillow(images, op, POLICY_STRENGTHS[op], "triton")


@both_backends
@pytest.mark.parametrize(
    ("op", "strengths"),
    [
        (Op.SHEAR_X, [-1e12, -1, 2.5]),
        (Op.SHEAR_Y, [1e12, 1, -0.5]),
        (Op.TRANSLATE_X, [-1e6, -0.125, 0.125, 1]),
        (Op.TRANSLATE_Y, [-1, -0.5, 0.5, 1e6]),
        (Op.ROTATE, [45, 90, 180, -90, 725]),
        (Op.COLOR, [-1, 0, 1e12]),
        (Op.POSTERIZE, [1, 2, 3]),
        (Op.SOLARIZE, [-5, 128, 1e12]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_strengths_beyond_the_policies(backend, op, strengths):
    assert_op_matches_pillow(sample_images(9, 12)[:1], op, strengths, backend)


@both_backends
def test_autocontrast_rounds_as_pillow_does_for_each_range(backend):
    views = 15 if is_interpreted(backend) else 255
    rng = np.random.default_rng(2)
    span = np.linspace(1, 255, views).astype(int)[:, None, None, None]
    low = rng.integers(0, 256 - span, (views, 1, 1, 3))
    images = (low + np.minimum(np.arange(256).reshape(16, 16, 1), span)).astype(np.uint8)
    assert_op_matches_pillow(images, Op.AUTOCONTRAST, [0], backend)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_pairs_of_ops_in_a_whole_chain(backend):
    ops = np.array([(first, second) for first in Op for second in Op])[:: 7 if is_interpreted(backend) else 1]
    rows = np.random.default_rng(3).integers(0, 6, len(ops))
    assert_matches_pillow(sample_images(32, 32), rows, random_edits(ops, 32, 32), backend)


@pytest.mark.parametrize(
    ("backend", "size"),
    [
        *[("torch", size) for size in [(1, 1), (2, 9), (9, 1), (8, 8), (45, 37), (224, 224)]],
        *[("triton", size) for size in [(2, 9), (8, 8), (45, 37)]],
        *[pytest.param("triton", size, marks=pytest.mark.slow) for size in [(1, 1), (9, 1), (224, 224)]],
    ],
    ids=str,
)
def test_whole_chains_at_other_sizes(backend, size):
    rng = np.random.default_rng(4)
    ops = np.append(rng.permutation(len(Op)), Op.NONE).reshape(-1, 2)
    if is_interpreted(backend) and size == (224, 224):
        ops = np.array([(Op.ROTATE, Op.EQUALIZE), (Op.SHEAR_Y, Op.CONTRAST)])
    params = random_edits(ops, *size)
    reach = np.array(size) // 3  # a longer shift would leave the smallest images all black
    params = replace(params, shift=params.shift.clip(-reach, reach))
    assert_matches_pillow(sample_images(*size), np.arange(len(ops)) % 3, params, backend)


@both_backends
def test_batch_without_ops(backend):
    params = random_edits(np.zeros((8, 2), np.int64), 33, 47)
    params.shift[:2] = [(-100, 0), (0, 2**30)]
    params.cutout[2:5] = [(5, 5, 5, 9), (9, 9, 3, 3), (-(2**40), 3, 2**40, 6)]
    assert_matches_pillow(sample_images(33, 47), np.arange(8) % 2, params, backend)


def test_torch_backend_splits_large_groups(monkeypatch):
    monkeypatch.setattr(augment_torch, "VALUES_PER_CHUNK", 4 * 8 * 8 * 3)
    assert_op_matches_pillow(sample_images(8, 8)[:1], Op.ROTATE, POLICY_STRENGTHS[Op.ROTATE], "torch")


@both_backends
@pytest.mark.parametrize("rows", [[4, 0, 4], []], ids=["repeated", "empty"])
def test_no_edits_only_normalises_into_channels_last(backend, rows):
    images, rows = sample_images(10, 14), np.array(rows, np.int64)
    strided = torch.tensor(images, device=DEVICE)[:, ::2]
    views = augment(strided, rows, None, MEAN, STD, backend=backend)
    assert views.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(views, normalised(images[rows, ::2]).to(DEVICE), rtol=0, atol=0)


@both_backends
def test_rows_beyond_two_gibibytes(backend):
    # On the host, pages that are never touched cost no memory.
    count = 2**31 // (32 * 32 * 3) + 2
    pixels = torch.empty((count, 32, 32, 3), dtype=torch.uint8, device=DEVICE)
    image = sample_images(32, 32)[:1]
    pixels[-1:] = torch.from_numpy(image)
    params = replace(no_edits(1), flip=np.ones(1, bool))
    views = augment(pixels, np.array([count - 1]), params, MEAN, STD, backend=backend)
    assert torch.equal(views.cpu(), normalised(image).flip(3))


def test_torch_backend_reads_no_value_from_the_device():
    # A meta tensor has no values, so any attempt to read one raises.
    pixels = torch.empty((1, 8, 9, 3), dtype=torch.uint8, device="meta")
    params = random_edits(np.array([(op, op) for op in Op]), 8, 9)
    views = augment(pixels, np.zeros(len(Op), np.int64), params, MEAN, STD, backend="torch")
    assert views.shape == (len(Op), 3, 8, 9)


@pytest.mark.gpu
@both_backends
def test_never_waits_for_the_gpu(backend):
    pixels = torch.tensor(sample_images(32, 32), device=DEVICE)
    params = random_edits(np.array([(op, op) for op in Op]), 32, 32)
    torch.cuda.set_sync_debug_mode("error")
    try:
        augment(pixels, np.zeros(len(Op), np.int64), params, MEAN, STD, backend=backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixels": torch.zeros(2, 4, 4, 3)}, "pixels must be uint8"),
        ({"pixels": torch.zeros(2, 3, 4, 4, dtype=torch.uint8)}, "pixels must be uint8"),
        ({"pixels": torch.zeros(2, 1, MAX_SIDE + 1, 3, dtype=torch.uint8)}, "image sides"),
        ({"rows": np.array([2])}, "rows must lie"),
        ({"rows": np.array([-1])}, "rows must lie"),
        ({"rows": np.array([0.5])}, "rows must be integers"),
        ({"params": no_edits(2)}, "params.shift must have shape"),
        ({"params": single_op(len(Op), [0])}, "params.ops must hold"),
        ({"params": single_op(Op.ROTATE, [np.nan])}, "params.strengths must be finite"),
        ({"params": single_op(Op.POSTERIZE, [4.5])}, "whole number of bits"),
        ({"mean": (0.5,)}, "three values"),
        ({"std": (1, 0, 1)}, "std positive"),
    ],
)
def test_bad_arguments_are_named(change, message):
    pixels = torch.zeros(2, 4, 4, 3, dtype=torch.uint8)
    arguments = {"pixels": pixels, "rows": np.array([1]), "params": None, "mean": MEAN, "std": STD}
    with pytest.raises(ValueError, match=message):
        augment(**arguments | change)
