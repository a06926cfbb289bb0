"""Reads and writes `images.zip`: the exemplars and a few test images, so that `cpns add` needs no dataset."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from cpns.configs.errors import UserError
from cpns.configs.schema import Config
from cpns.engine.memory.exemplars import Ids
from cpns.engine.storage.migrations import IMAGE_ARCHIVE_VERSION, require_known_version
from cpns.engine.storage.run_folder import atomic_write
from cpns.pipelines.decode import load_picture, open_picture, rgb_picture
from cpns.pipelines.index import ImageSet
from cpns.pipelines.reading import thread_map
from cpns.pipelines.scenario import Scenario

KINDS = ("exemplars", "reserved", "held_out")
_LOSSLESS_PIXELS = 128 * 128
# Larger pictures are decoded one at a time. Each thread that held one would keep its memory afterwards.
_SMALL_PIXELS = 1_000_000


def archive_index(scenario: Scenario, ids: dict[str, dict[int, Ids]]) -> dict[str, Any]:
    """Return the content of `index.json`. `ids` has the images' rows by kind and by label."""
    labels = range(len(scenario.class_names))
    counts = {kind: [len(ids[kind].get(label, ())) for label in labels] for kind in KINDS}
    return {"version": IMAGE_ARCHIVE_VERSION, "classes": scenario.class_names, "counts": counts}


def write_images(path: Path, scenario: Scenario, ids: dict[str, dict[int, Ids]], config: Config) -> None:
    """Write the archive. Members are named `<kind>/<label>/<rank>`, never after classes or files."""
    members = {
        f"{kind}/{label}/{rank}": (scenario.test if kind == "held_out" else scenario.train, row)
        for kind in KINDS
        for label, rows in ids[kind].items()
        for rank, row in enumerate(rows)
    }
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("index.json", json.dumps(archive_index(scenario, ids)))
        small = thread_map(lambda member: _encode_if_small(*member, config), members.values())
        for name, content in zip(members, small, strict=True):
            archive.writestr(name, content or _encode(*members[name], config))


def holds_images(path: Path, index: dict[str, Any]) -> bool:
    """Return whether the archive is intact, and its index has these entries."""
    try:
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("index.json")).items() >= index.items() and not archive.testzip()
    except (FileNotFoundError, zipfile.BadZipFile, KeyError):
        return False


def count_images(path: Path) -> int:
    try:
        with zipfile.ZipFile(path) as archive:
            return len(archive.namelist()) - 1
    except (FileNotFoundError, zipfile.BadZipFile):
        return 0


def unpack_images(path: Path, classes: list[str], folder: Path) -> dict[str, list[list[str]]]:
    """Extract the archive into `folder`, and return the files' paths by kind and by class."""
    with _opened(path, classes) as (archive, index):
        try:
            return {
                kind: [
                    [archive.extract(f"{kind}/{label}/{rank}", folder) for rank in range(count)]
                    for label, count in enumerate(index["counts"][kind])
                ]
                for kind in KINDS
            }
        except OSError as error:
            raise UserError(
                f"Cannot unpack {path} into {folder.parent}: {error.strerror}. "
                "TMPDIR can name another folder."
            ) from error


def copy_images(path: Path, to: Path, classes: list[str], new_names: list[str]) -> None:
    with (
        _opened(path, classes) as (archive, index),
        atomic_write(to) as file,
        zipfile.ZipFile(file, "w") as copy,
    ):
        copy.writestr("index.json", json.dumps(index | {"classes": new_names}))
        for name in (name for name in archive.namelist() if name != "index.json"):
            copy.writestr(name, archive.read(name))


@contextmanager
def _opened(path: Path, classes: list[str]) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    remedy = "Run its command again, with run.keep_images=true."
    try:
        with zipfile.ZipFile(path) as archive:
            index = json.loads(archive.read("index.json"))
            require_known_version(path, index["version"], IMAGE_ARCHIVE_VERSION)
            if index["classes"] != classes:
                raise UserError(f"The run in {path.parent} has not finished. {remedy}")
            yield archive, index
    except (zipfile.BadZipFile, KeyError) as error:
        raise UserError(f"{path} is damaged ({error}). {remedy}") from error


def _encode_if_small(images: ImageSet, row: int, config: Config) -> bytes | None:
    if images.paths is not None:
        with open_picture(images.paths[row]) as picture:
            if picture.width * picture.height > _SMALL_PIXELS:
                return None
    return _encode(images, row, config)


def _encode(images: ImageSet, row: int, config: Config) -> bytes:
    """Encode an image as upright RGB without metadata. A photo shrinks to twice the side of a view."""
    content, side = BytesIO(), 2 * config.data.image_size
    if images.paths is None or images.fit:
        picture = load_picture(images, row)
    else:
        with open_picture(images.paths[row]) as opened:
            opened.draft(None, (2 * side, 2 * side))  # a large JPEG is decoded at a fraction of its size
            picture = rgb_picture(opened, images.conversion)
    if (scale := side / min(picture.size)) < 1:
        size = (round(picture.width * scale), round(picture.height * scale))
        picture = picture.resize(size, Image.Resampling.LANCZOS)
    picture.info.clear()
    if config.augment.crop == "pad" or picture.width * picture.height <= _LOSSLESS_PIXELS:
        picture.save(content, "PNG", compress_level=1)
    else:
        picture.save(content, "JPEG", quality=95, subsampling=0)
    return content.getvalue()
