"""The inputs of the DALI graph for one request: encoded images, and the region of each view."""

import io
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cpns.pipelines.augment.draws import draw_boxes
from cpns.pipelines.augment.pillow_views import crop_views
from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.decode import JPEG_END, load_picture, read_file, require_size, turn_upright
from cpns.pipelines.index import ImageSet
from cpns.pipelines.reading import decoding
from cpns.pipelines.sampler import Request

Feed = dict[str, list[NDArray[np.uint8]] | NDArray[np.int32] | NDArray[np.float32]]

# DALI holds a whole batch at full size, so larger photos go to Pillow, which holds one at a time.
MOST_PIXELS_FOR_DALI = 13_000_000

# JPEG markers.
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_START_OF_SCAN = 0xDA
_ADOBE = 0xEE


def plain_jpeg_shape(encoded: bytes) -> tuple[int, int] | None:
    """Return the height and width of a complete 8-bit grey or YCbCr JPEG, and None for any other file.

    Only on those files do DALI's decoders and Pillow agree. Reading the header here holds the GIL, which
    the training loop needs, for a fraction of the time that `Image.open` would.
    """
    if not (encoded.startswith(b"\xff\xd8") and encoded.endswith(JPEG_END)):
        return None
    shape, position = None, 2
    while position + 4 < len(encoded) and encoded[position] == 0xFF:
        marker, body = encoded[position + 1], encoded[position + 4 : position + 19]
        if marker == _START_OF_SCAN:
            return shape
        if marker == _ADOBE and body[11:12] == b"\0":  # the channels are stored untransformed
            return None
        if marker in _HUFFMAN_FRAMES:
            height, width = int.from_bytes(body[1:3]), int.from_bytes(body[3:5])
            if body[:1] != b"\x08" or body[5:6] not in (b"\1", b"\3") or body[6::3] == b"RGB":
                return None
            shape = (height, width) if height and width else None
        position += 2 + int.from_bytes(encoded[position + 2 : position + 4])
    return None


def _is_upright(encoded: bytes) -> bool:
    try:
        return turn_upright(Image.open(io.BytesIO(encoded))) is None
    except Exception:  # `decode` meets the same damage, and names the file
        return False


class Sample(NamedTuple):
    encoded: bytes  # a file that DALI decodes as Pillow would
    shape: tuple[int, int]  # its height and width
    cropped: bool = False  # it holds the views' finished crops, one below the other


def read_sample(images: ImageSet, request: Request, column: int, policy: Policy, trust_jpegs: bool) -> Sample:
    """Read one image of a request. Pillow decodes and crops it if DALI might decode it differently."""
    row = int(request.ids[column])
    if images.paths is None:
        return _cropped(load_picture(images, row), images, request, column, policy)
    encoded = read_file(images.paths[row])
    shape = plain_jpeg_shape(encoded) if trust_jpegs and not images.fit else None
    suits_dali = shape is not None and shape[0] * shape[1] <= MOST_PIXELS_FOR_DALI
    if shape and suits_dali and (not images.conversion.honour_exif or _is_upright(encoded)):
        if policy.crop == "pad":
            require_size(images, row, shape, policy.size)
        return Sample(encoded, shape)
    with decoding:
        return _cropped(load_picture(images, row, encoded), images, request, column, policy)


def _cropped(picture: Image.Image, images: ImageSet, request: Request, column: int, policy: Policy) -> Sample:
    if policy.crop == "pad":
        require_size(images, int(request.ids[column]), (picture.height, picture.width), policy.size)
        crops = [picture]
    else:
        # Several batches wait in the queue, and at full size a batch of phone photos takes gigabytes.
        seeds = None if request.view_seeds is None else request.view_seeds[:, column]
        crops = crop_views(picture, policy, seeds)
    height, width = len(crops) * policy.size, policy.size
    # A PPM file is a short header and the raw pixels, so one graph serves every source.
    pixels = b"".join(crop.tobytes() for crop in crops)
    return Sample(b"P6 %d %d 255\n" % (width, height) + pixels, (height, width), cropped=True)


def make_feed(samples: list[Sample], request: Request, policy: Policy) -> Feed:
    """Return the graph's inputs by name. A view is a window, resized, of a box cut from the image.

    Training cuts a box and takes all of it, so that the filter sees nothing outside it, as in torchvision.
    Evaluation takes a window of the whole image, which equals resizing first and cropping afterwards.
    """
    feed: Feed = {"encoded": [np.frombuffer(sample.encoded, np.uint8) for sample in samples]}
    if policy.crop == "pad":
        return feed
    shapes = np.array([sample.shape for sample in samples], np.int64)  # [b, 2]
    cropped = np.array([[sample.cropped] for sample in samples])  # [b, 1]
    size = policy.size
    for view in range(request.views):
        if request.view_seeds is None:
            corners, extents = np.zeros_like(shapes), shapes
            window = policy.evaluation.window
            windows = np.array([window(*sample.shape) for sample in samples])
            scales = shapes / windows[:, :2]
            starts, ends = windows[:, 2:] * scales, (windows[:, 2:] + size) * scales
        else:
            boxes = draw_boxes(policy, shapes, request.view_seeds[view])
            corners, extents = np.split(boxes, 2, axis=1)
            starts, ends = np.zeros(shapes.shape), extents
        feed[f"corner{view}"] = np.where(cropped, [view * size, 0], corners).astype(np.int32)
        feed[f"extent{view}"] = np.where(cropped, size, extents).astype(np.int32)
        feed[f"start{view}"] = np.where(cropped, 0, starts).astype(np.float32)
        feed[f"end{view}"] = np.where(cropped, size, ends).astype(np.float32)
    return feed
