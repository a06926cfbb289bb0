import gc
import importlib.util
import itertools
import multiprocessing
import os
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision import transforms

from cpns.pipelines.dali_samples import plain_jpeg_shape
from cpns.pipelines.draws import draw_crop_boxes
from cpns.pipelines.errors import UserError
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loader import Request, choose_loader, open_loader
from cpns.pipelines.loader_check import check_loader
from cpns.pipelines.policy import Policy

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HAS_DALI = bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))
needs_dali = pytest.mark.skipif(not HAS_DALI, reason="needs DALI")
DALI = pytest.param("dali", marks=needs_dali)
every_loader = pytest.mark.parametrize("name", ["resident", "torchvision", DALI])
resizing_loaders = pytest.mark.parametrize("name", ["torchvision", DALI])

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PAD = Policy(16, "pad", 4, True, 63 / 255, "cifar10", 8, MEAN, STD, fill=121)
RESIZED = Policy(56, "resized", 0, True, 63 / 255, "none", 0, MEAN, STD)
# Tolerances in 8-bit levels. nvJPEG does not round as libjpeg does.
EXACT = 1e-3
JPEG_LEVELS = 4 if DEVICE.type == "cuda" else EXACT
MEAN_RESIZED_LEVELS = 1.5 if DEVICE.type == "cuda" else 0.5


def picture(seed, height=16, width=16):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def file_set(paths, **options):
    return ImageSet(np.zeros(len(paths), np.int64), [str(path) for path in paths], **options)


def request(ids, views=0, seed=0):
    seeds = np.random.default_rng(seed).integers(0, 2**64, (views, len(ids)), dtype=np.uint64)
    return Request(np.array(ids, np.int64), seeds if views else None)


def opened(name, policy, workers=0, max_batch=32):
    return closing(open_loader(name, policy, DEVICE, max_batch=max_batch, workers=workers))


def levels(batch):
    """A batch back on the scale of 8-bit pixels, [n, size, size, 3]."""
    return (batch.cpu().permute(0, 2, 3, 1).numpy() * STD + MEAN) * 255


def load(name, policy, images, requests=None, workers=0):
    with opened(name, policy, workers) as loader:
        return levels(torch.cat(list(loader.batches(images, requests or [request(range(len(images)))]))))


@pytest.fixture(scope="module")
def small():
    return ImageSet(np.zeros(20, np.int64), pixels=np.stack([picture(seed) for seed in range(20)]))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    shapes = [(150, 200), (333, 121), (64, 64), (20, 31), (65, 400), (1, 1)]
    for seed, shape in enumerate(shapes):
        # The noise makes a resize without antialiasing fail.
        noise = np.random.default_rng(seed).integers(-40, 40, (*shape, 1))
        noisy = Image.fromarray((np.asarray(picture(seed, *shape)) + noise).clip(0, 255).astype(np.uint8))
        noisy.save(folder / f"{seed}.jpg", quality=95, progressive=seed == 1)
    return file_set(sorted(folder.iterdir()))


@every_loader
def test_batches_come_in_order_channels_last_and_belong_to_the_caller(name, small):
    ids = [[3], [5, 5, 1, 0], [19, 2]] * 3
    with opened(name, PAD, workers=2, max_batch=4) as loader:
        batches = list(loader.batches(small, map(request, ids)))
    for batch, rows in zip(batches, ids, strict=True):
        assert batch.dtype == torch.float32 and batch.device.type == DEVICE.type
        assert batch.is_contiguous(memory_format=torch.channels_last)
        np.testing.assert_allclose(levels(batch), small.pixels[rows], atol=EXACT)


@every_loader
def test_views_are_view_major_and_depend_only_on_image_and_seed(name, small):
    both = request([4, 9, 2], views=2)
    singles = [Request(both.ids[[i]], both.view_seeds[[view]][:, [i]]) for view in (0, 1) for i in range(3)]
    together = load(name, PAD, small, [both])
    np.testing.assert_allclose(together, load(name, PAD, small, singles), atol=EXACT)
    assert np.abs(together[:3] - together[3:]).mean() > 10


@pytest.mark.parametrize("name", ["resident", DALI])
@pytest.mark.parametrize("autoaugment", ["cifar10", "imagenet"])
def test_padded_training_views_equal_pillows(name, autoaugment, small):
    policy = replace(PAD, autoaugment=autoaugment)
    requests = [request(range(20), views=2, seed=seed) for seed in range(10)]
    expected = load("torchvision", policy, small, requests)
    np.testing.assert_allclose(load(name, policy, small, requests), expected, atol=EXACT)


def test_the_reference_crops_as_torchvisions_transforms_do(photos):
    pictures = [Image.open(path).convert("RGB") for path in photos.paths]
    evaluation = transforms.Compose([transforms.Resize(64), transforms.CenterCrop(56)])
    expected = np.stack([evaluation(image) for image in pictures])
    np.testing.assert_allclose(load("torchvision", RESIZED, photos), expected, atol=EXACT)

    training = request(range(len(photos)), views=1)
    boxes = draw_crop_boxes(np.array([image.size[::-1] for image in pictures]), training.view_seeds[0])
    crop = transforms.functional.resized_crop
    expected = np.stack([crop(image, *box, [56, 56]) for image, box in zip(pictures, boxes, strict=True)])
    crop_only = replace(RESIZED, flip=False, brightness=0)
    np.testing.assert_allclose(load("torchvision", crop_only, photos, [training]), expected, atol=EXACT)


@needs_dali
@pytest.mark.parametrize("views", [0, 1, 2])
def test_dalis_resized_views_are_close_to_pillows(views, photos):
    requests = [request(range(count), views, seed=count) for count in (6, 1, 4, 6)]
    errors = np.abs(load("dali", RESIZED, photos, requests) - load("torchvision", RESIZED, photos, requests))
    assert errors.mean(axis=(1, 2, 3)).max() < MEAN_RESIZED_LEVELS


@needs_dali
def test_dali_reads_a_file_once_for_both_views_and_decodes_plain_jpegs_itself(photos, monkeypatch):
    reads = []

    def read_file(path):
        reads.append(path)
        return Path(path).read_bytes()

    monkeypatch.setattr("cpns.pipelines.dali_samples.read_file", read_file)
    monkeypatch.setattr("cpns.pipelines.dali_samples.decode", lambda *_: pytest.fail("Pillow decoded"))
    load("dali", RESIZED, photos, [request(range(6), views=2)])
    assert reads == photos.paths


@pytest.fixture(scope="module")
def odd_files(tmp_path_factory):
    """Files of unusual kinds, and the RGB picture that each stands for."""
    folder = tmp_path_factory.mktemp("odd")
    rgb = picture(0)
    grey, palette = rgb.convert("L"), rgb.quantize(32)
    translucent = Image.merge("RGBA", [*rgb.split(), grey])
    lossless = {
        "grey.png": (grey, grey, {}),
        "grey alpha.png": (translucent.convert("LA"), grey, {}),
        "palette.png": (palette, palette, {"transparency": bytes(range(32))}),
        "café.PNG": (translucent, rgb, {}),
        "16 bits.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey, {}),
        "png.JPEG": (rgb, rgb, {"format": "PNG"}),
        "bitmap.bmp": (rgb, rgb, {}),
    }
    expected = {}
    for name, (stored, meant, options) in lossless.items():
        stored.save(folder / name, **options)
        expected[folder / name] = meant.convert("RGB")
    lossy = {
        "cmyk.JPEG": (rgb.convert("CMYK"), {}),
        "grey.jpg": (grey, {}),
        "rgb.jpg": (rgb, {"keep_rgb": True}),
    }
    for name, (stored, options) in lossy.items():
        stored.save(folder / name, quality=100, **options)
        expected[folder / name] = Image.open(folder / name).convert("RGB")
    return expected


@every_loader
def test_grey_palette_alpha_16_bit_cmyk_and_misnamed_files_give_the_same_picture(name, odd_files):
    found = load(name, PAD, file_set(odd_files))
    np.testing.assert_allclose(found, np.stack(list(odd_files.values())), atol=JPEG_LEVELS)


def test_only_whole_grey_and_ycbcr_jpegs_are_left_to_dalis_decoder(odd_files, photos):
    assert [path.name for path in odd_files if plain_jpeg_shape(path.read_bytes())] == ["grey.jpg"]
    progressive = Path(photos.paths[1]).read_bytes()
    assert plain_jpeg_shape(progressive) == (333, 121) and plain_jpeg_shape(progressive[:-9]) is None


def test_many_small_pngs_decode_exactly_among_other_files(tmp_path):
    pictures = [picture(seed) for seed in range(300)]
    paths = [tmp_path / f"{row}.{'png' if row % 7 else 'bmp'}" for row in range(300)]
    for image, path in zip(pictures, paths, strict=True):
        image.save(path)
    np.testing.assert_allclose(load("resident", PAD, file_set(paths)), np.stack(pictures), atol=EXACT)


def save_sideways(path, upright):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100, subsampling=0)


@every_loader
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_exif_orientation_applies_only_where_it_is_honoured(name, suffix, tmp_path):
    path = tmp_path / f"photo.{suffix}"
    save_sideways(path, picture(0))
    stored = np.asarray(Image.open(path))
    np.testing.assert_allclose(load(name, PAD, file_set([path]))[0], stored, atol=JPEG_LEVELS)
    turned = load(name, PAD, file_set([path], honour_exif=True))[0]
    np.testing.assert_allclose(turned, np.rot90(stored, -1), atol=EXACT)


@resizing_loaders
def test_a_sideways_photo_is_cropped_as_the_upright_one(name, tmp_path):
    upright = picture(0, 120, 70)
    upright.save(tmp_path / "upright.png")
    save_sideways(tmp_path / "sideways.jpg", upright)
    images = file_set([tmp_path / "upright.png", tmp_path / "sideways.jpg"], honour_exif=True)
    for views in (0, 2):
        first, second = (load(name, RESIZED, images, [request([row], views)]) for row in (0, 1))
        assert np.abs(first - second).mean() < 1


def without_tables(jpeg):
    """Still a whole JPEG by its first and last bytes and its header, so only a decoder sees the damage."""
    return jpeg.replace(b"\xff\xdb", b"\xff\xfe")


@every_loader
@pytest.mark.parametrize(
    ("suffix", "spoil"),
    [
        ("jpg", lambda whole: b""),
        ("jpg", lambda whole: b"<html>Not found</html>"),
        ("jpg", lambda whole: whole[:-40]),
        ("jpg", without_tables),
        ("png", lambda whole: whole[: len(whole) // 2]),
        ("png", lambda whole: whole[:60] + bytes(100) + whole[160:]),
    ],
    ids=["empty", "text", "truncated jpeg", "damaged jpeg", "truncated png", "damaged png"],
)
def test_an_unreadable_image_is_named_without_a_traceback(name, suffix, spoil, tmp_path, small):
    good, bad = tmp_path / f"good.{suffix}", tmp_path / f"bad.{suffix}"
    picture(0).save(good)
    bad.write_bytes(spoil(good.read_bytes()))
    with opened(name, PAD, workers=1) as loader:
        with pytest.raises(UserError) as caught:
            list(loader.batches(file_set([good, bad]), [request([0, 1])]))
        check_loader(loader, PAD, small)  # the loader outlives the error
    assert str(bad) in str(caught.value) and "\n" not in str(caught.value)


@every_loader
def test_pad_and_crop_names_an_image_of_another_size(name, photos):
    with pytest.raises(UserError, match=r"0\.jpg is 200×150"):
        load(name, PAD, photos)


@every_loader
def test_an_evaluation_can_interrupt_an_endless_training_stream(name, small):
    def stream():
        return (request([step % 20, 7], views=2, seed=step) for step in itertools.count())

    expected = load(name, PAD, small, list(itertools.islice(stream(), 3)))
    other = small.select([8, 3])
    state = torch.get_rng_state()
    with opened(name, PAD, workers=1) as loader:
        training, found = loader.batches(small, stream()), []
        for _ in range(3):
            found.append(next(training))
            (evaluated,) = loader.batches(other, [request([1])])
            np.testing.assert_allclose(levels(evaluated), small.pixels[[3]], atol=EXACT)
    np.testing.assert_allclose(levels(torch.cat(found)), expected, atol=EXACT)
    assert torch.equal(torch.get_rng_state(), state)
    assert next(training, None) is None


def resources():
    """Threads, open files, child processes and resident megabytes."""
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":  # it ends, and closes its pipe, just after its DataLoader
            thread.join(1)
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
    return np.array(
        [*counts, len(multiprocessing.active_children()), pages * os.sysconf("SC_PAGESIZE") >> 20]
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@every_loader
@pytest.mark.parametrize("calls", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_threads_files_and_memory_do_not_grow_with_finished_or_abandoned_iterators(
    name, calls, small, photos
):
    policy, images = (PAD, small) if name == "resident" else (RESIZED, photos)

    def use(loader, times):
        for call in range(times):
            with closing(loader.batches(images, [request(range(6), call % 3)] * 6)) as batches:
                next(batches) if call % 2 else list(batches)

    with opened(name, policy, workers=1) as loader:
        use(loader, 6)
        before = resources()
        use(loader, calls)
        assert (resources() - before <= [2, 2, 0, 40]).all()


def test_auto_picks_by_policy_device_and_what_is_installed(small, photos, monkeypatch):
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    assert choose_loader("auto", PAD, small, gpu)[0] == "resident"
    assert choose_loader("auto", RESIZED, photos, cpu)[0] == "torchvision"
    assert choose_loader("auto", RESIZED, photos, gpu)[0] == ("dali" if HAS_DALI else "torchvision")
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert choose_loader("auto", RESIZED, photos, gpu) == ("torchvision", "DALI is not installed")
    for name, remedy in (
        ("dali", "nvidia-dali-cuda"),
        ("resident", "resized crops"),
        ("ffcv", "Choose auto"),
    ):
        with pytest.raises(UserError, match=remedy):
            choose_loader(name, RESIZED, photos, gpu)


@resizing_loaders
@pytest.mark.parametrize("max_batch", [1, 32])
def test_the_start_up_check_accepts_a_sound_loader(name, max_batch, photos):
    policy = replace(RESIZED, autoaugment="imagenet")
    with opened(name, policy, max_batch=max_batch) as loader:
        check_loader(loader, policy, photos)


@pytest.mark.parametrize(
    ("fault", "kind"), [({"mean": MEAN[::-1]}, "evaluation"), ({"flip": False}, "training")]
)
def test_the_start_up_check_refuses_a_loader_that_makes_other_views(fault, kind, small):
    message = f"{kind} views .* data.loader=torchvision"
    with opened("resident", replace(PAD, **fault)) as loader, pytest.raises(UserError, match=message):
        check_loader(loader, PAD, small)


@needs_dali
def test_no_dali_pipeline_is_left_for_a_forked_workers_garbage_collector(photos, tmp_path):
    from nvidia.dali import Pipeline

    def running():
        return sum(type(item) is Pipeline and item._pipe is not None for item in gc.get_objects())

    (tmp_path / "bad.jpg").write_bytes(without_tables(Path(photos.paths[0]).read_bytes()))
    gc.collect()
    gc.disable()
    try:
        load("dali", RESIZED, photos)
        assert running() == 0
        with pytest.raises(UserError):
            load("dali", RESIZED, file_set([tmp_path / "bad.jpg"]))
        assert running() == 0
    finally:
        gc.enable()
