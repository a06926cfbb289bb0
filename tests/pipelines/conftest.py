import numpy as np
import pytest
from PIL import Image

from cpns.pipelines.index import ImageSet
from loading import file_set, picture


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
