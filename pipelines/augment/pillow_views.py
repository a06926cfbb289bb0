"""The reference implementation of every view, with Pillow's operations, one image at a time."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from cpns.kernels.augment.params import AugmentParams, Op
from cpns.pipelines.augment.draws import draw_boxes, draw_params
from cpns.pipelines.augment.evaluation import FILTERS
from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.decode import convert_image_errors, load_picture, require_size, rgb_picture
from cpns.pipelines.index import Conversion, ImageSet
from cpns.pipelines.sampler import Request

_GREY = (128, 128, 128)
_NEAREST, _BICUBIC = Image.Resampling.NEAREST, Image.Resampling.BICUBIC


def _affine(view: Image.Image, matrix: tuple[float, ...], resample: Image.Resampling) -> Image.Image:
    return view.transform(view.size, Image.Transform.AFFINE, matrix, resample, fillcolor=_GREY)


_OPERATIONS: dict[Op, Callable[[Image.Image, float], Image.Image]] = {
    Op.NONE: lambda view, _: view,
    Op.SHEAR_X: lambda view, slope: _affine(view, (1, slope, 0, 0, 1, 0), _BICUBIC),
    Op.SHEAR_Y: lambda view, slope: _affine(view, (1, 0, 0, slope, 1, 0), _BICUBIC),
    Op.TRANSLATE_X: lambda view, share: _affine(view, (1, 0, share * view.width, 0, 1, 0), _NEAREST),
    Op.TRANSLATE_Y: lambda view, share: _affine(view, (1, 0, 0, 0, 1, share * view.height), _NEAREST),
    Op.ROTATE: lambda view, degrees: view.rotate(degrees, _NEAREST, fillcolor=_GREY),
    Op.COLOR: lambda view, factor: ImageEnhance.Color(view).enhance(factor),
    Op.CONTRAST: lambda view, factor: ImageEnhance.Contrast(view).enhance(factor),
    Op.SHARPNESS: lambda view, factor: ImageEnhance.Sharpness(view).enhance(factor),
    Op.BRIGHTNESS: lambda view, factor: ImageEnhance.Brightness(view).enhance(factor),
    Op.POSTERIZE: lambda view, bits: ImageOps.posterize(view, int(bits)),
    Op.SOLARIZE: lambda view, threshold: ImageOps.solarize(view, int(np.ceil(threshold))),
    Op.AUTOCONTRAST: lambda view, _: ImageOps.autocontrast(view),
    Op.EQUALIZE: lambda view, _: ImageOps.equalize(view),
    Op.INVERT: lambda view, _: ImageOps.invert(view),
}


def _apply_edits(view: Image.Image, params: AugmentParams, row: int) -> Image.Image:
    down, right = params.shift[row].tolist()
    view = view.transform(
        view.size, Image.Transform.AFFINE, (1, 0, right, 0, 1, down), fillcolor=(params.fill,) * 3
    )
    if params.flip[row]:
        view = ImageOps.mirror(view)
    if params.brightness[row] != 1:
        view = ImageEnhance.Brightness(view).enhance(float(params.brightness[row]))
    for op, strength in zip(params.ops[row].tolist(), params.strengths[row].tolist(), strict=True):
        view = _OPERATIONS[Op(op)](view, strength)
    top, left, bottom, right = params.cutout[row].tolist()
    view.paste((0, 0, 0), (left, top, right, bottom))
    return view


def evaluation_tensor(picture: Image.Image, policy: Policy, conversion: Conversion) -> Tensor:
    """Return the evaluation view, float32 [3, size, size], of a picture as `Image.open` gives it.

    Unlike the loaders, a "pad" policy takes a picture of any size here.
    """
    with convert_image_errors(str(getattr(picture, "filename", "") or "in memory")):
        picture = rgb_picture(picture, conversion)
    return torch.from_numpy(policy.evaluation.array(picture))


def crop_views(picture: Image.Image, policy: Policy, seeds: NDArray[np.uint64] | None) -> list[Image.Image]:
    """Crop the picture to the policy's size: once for each seed, or once for evaluation."""
    size, resample = policy.size, FILTERS[policy.interpolation]
    if policy.crop == "pad":
        return [picture] * (1 if seeds is None else len(seeds))
    if seeds is None:
        return [policy.evaluation.fit(picture)]
    boxes = draw_boxes(policy, np.tile([picture.height, picture.width], (len(seeds), 1)), seeds)
    return [
        picture.crop((left, top, left + width, top + height)).resize((size, size), resample)
        for top, left, height, width in boxes.tolist()
    ]


def render(images: ImageSet, request: Request, policy: Policy) -> Tensor:
    """Render a request's views on the CPU, as uint8 [views * b, size, size, 3]."""
    seeds, count = request.view_seeds, len(request.ids)
    params = None if seeds is None else draw_params(policy, seeds.ravel())
    pixels = np.empty((request.views * count, policy.size, policy.size, 3), np.uint8)
    for column, image_id in enumerate(request.ids.tolist()):
        picture = load_picture(images, image_id)
        if policy.crop == "pad":
            require_size(images, image_id, (picture.height, picture.width), policy.size)
        for view, crop in enumerate(crop_views(picture, policy, None if seeds is None else seeds[:, column])):
            row = view * count + column
            pixels[row] = np.asarray(crop if params is None else _apply_edits(crop, params, row))
    return torch.from_numpy(pixels)
