"""Finding the images in a tar archive, and in the tars that it holds, by reading only their headers."""

import os
import posixpath
import tarfile
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.pipelines.decode import is_hidden, is_image
from cpns.pipelines.progress import ProgressReporter
from cpns.pipelines.reading import thread_map

_MAX_PADDING = 2**20  # bytes of zeros after the last member; tar writes up to 10 KB unless told otherwise
_BUFFER = 2 * tarfile.BLOCKSIZE  # the default is the file system's block, which can be megabytes

Extent = tuple[int, int]  # an offset in the outer archive, and a size


class TarIndex(NamedTuple):
    """Where an archive's images lie, sorted by folder and name. An inner `<folder>.tar` is a folder."""

    folders: NDArray[np.str_]  # [F], sorted
    counts: NDArray[np.int64]  # [F + 1]: the images of each folder, then those of the outer archive itself
    names: NDArray[np.uint8]  # the images' names, `<folder>/<file>` or `<file>`, joined
    lengths: NDArray[np.int64]  # [N]: of each name
    extents: NDArray[np.int64]  # [N, 2]


def scan_archive(path: str) -> TarIndex:
    """Index the archive, or raise a UserError if it is cut short or damaged."""
    outer = _list_members(path, (0, os.path.getsize(path)), path)
    inner = {posixpath.basename(name).removesuffix(".tar"): name for name in outer if name.endswith(".tar")}
    folders = sorted(inner)

    def scan_folder(folder: str) -> tuple[bytes, NDArray[np.int64]]:
        name = inner[folder]
        return _pack(_list_members(path, outer[name], f"{name} in {path}"), f"{folder}/")

    scanned = []
    with ProgressReporter().track("Indexing", len(folders), "classes") as advance:
        # There is a seek for each image, so the inner archives are read side by side.
        for folder in thread_map(scan_folder, folders):
            scanned.append(folder)
            advance(1)
    names, tables = zip(*scanned, _pack(outer, ""), strict=True)
    table = np.concatenate(tables)
    return TarIndex(
        folders=np.array(folders, np.str_),
        counts=np.array([len(rows) for rows in tables], np.int64),
        names=np.frombuffer(b"".join(names), np.uint8),
        lengths=table[:, 0].copy(),
        extents=table[:, 1:].copy(),
    )


def _pack(members: dict[str, Extent], prefix: str) -> tuple[bytes, NDArray[np.int64]]:
    """Return the images' sorted names, joined, and a row for each: its name's length, offset and size."""
    images = sorted(filter(is_image, members))
    encoded = [os.fsencode(prefix + name) for name in images]
    rows = [(len(full), *members[name]) for full, name in zip(encoded, images, strict=True)]
    return b"".join(encoded), np.array(rows, np.int64).reshape(-1, 3)


def _list_members(path: str, extent: Extent, shown_as: str) -> dict[str, Extent]:
    """List the files of the tar at `extent`. Of two with one name the later counts, as in unpacking."""
    start, end = extent[0], sum(extent)
    members: dict[str, Extent] = {}
    with open(path, "rb", buffering=_BUFFER) as file:
        file.seek(start)
        try:
            # tarfile starts at the file's position, and its offsets count from the start of the file.
            with tarfile.open(fileobj=file, mode="r:") as tar:
                for member in tar:
                    if tar.offset > end:
                        raise _incomplete(shown_as, f"is cut short: it ends inside {member.name}")
                    _add_member(members, member, shown_as)
                _require_end_marker(file, tar.offset, end, shown_as)
        except tarfile.TarError as error:
            raise _incomplete(shown_as, f"is cut short, damaged or no uncompressed tar ({error})") from None
    return members


def _add_member(members: dict[str, Extent], member: tarfile.TarInfo, shown_as: str) -> None:
    name = posixpath.normpath(member.name).lstrip("/")
    if member.isdir() or any(map(is_hidden, name.split("/"))):
        return
    if member.isreg() and not member.issparse():
        members[name] = (member.offset_data, member.size)
    elif member.islnk() and (target := posixpath.normpath(member.linkname).lstrip("/")) in members:
        members[name] = members[target]
    elif is_image(name) or name.endswith(".tar"):
        raise UserError(
            f"{shown_as} holds {name} as a link or a sparse file. "
            "Pack it again with `tar --dereference`, and without --sparse."
        )


def _require_end_marker(file: IO[bytes], offset: int, end: int, shown_as: str) -> None:
    """Raise unless the tar closes with a few blocks of zeros. tarfile stops silently at a bad header.

    A downloader that reserves the whole file first leaves a long run of zeros where it has not been yet.
    """
    if end - offset < tarfile.BLOCKSIZE:
        raise _incomplete(shown_as, "is cut short: its closing blocks are missing")
    file.seek(offset)
    if end - offset > _MAX_PADDING or file.read(end - offset).strip(b"\0"):
        raise _incomplete(shown_as, f"is damaged or incomplete: there is no header at byte {offset:,}")


def _incomplete(shown_as: str, fault: str) -> UserError:
    return UserError(f"{shown_as} {fault}. Download or copy the archive again.")
