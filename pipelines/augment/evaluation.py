"""What a model sees of a picture outside training. It needs no PyTorch, so that an export can use it too."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_LONGEST_RESIZE = 64  # in sides of a view


@dataclass(frozen=True)
class EvaluationView:
    size: int  # the side of the view
    shorter_side: int | None  # to resize to, before the centre is cut out; None stretches the whole picture
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def window(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Return the height and width to resize to, and the top and left of the view in that picture.

        The rounding is that of torchvision's Resize and CenterCrop.
        """
        if (shorter := self.shorter_side) is None:
            return self.size, self.size, 0, 0
        longer = int(shorter * max(height, width) / min(height, width))
        height, width = (shorter, longer) if height <= width else (longer, shorter)
        return height, width, round((height - self.size) / 2), round((width - self.size) / 2)

    def fit(self, picture: Image.Image) -> Image.Image:
        """Return the view of an RGB picture, as a picture of `size` × `size`."""
        size, resample = self.size, FILTERS[self.interpolation]
        height, width, top, left = self.window(picture.height, picture.width)
        if max(height, width) <= _LONGEST_RESIZE * size:
            return picture.resize((width, height), resample).crop((left, top, left + size, top + size))
        # A strip of 1 × 10,000 pixels would be resized to gigabytes. Its window differs only in rounding.
        across, down = picture.width / width, picture.height / height
        right, bottom = min((left + size) * across, picture.width), min((top + size) * down, picture.height)
        return picture.resize((size, size), resample, (left * across, top * down, right, bottom))

    def array(self, picture: Image.Image) -> NDArray[np.float32]:
        """Return the normalised view of an RGB picture, [3, size, size]."""
        scaled = np.asarray(self.fit(picture), np.float32) / np.float32(255)
        mean, std = np.array([self.mean, self.std], np.float32)
        return np.ascontiguousarray(((scaled - mean) / std).transpose(2, 0, 1))
