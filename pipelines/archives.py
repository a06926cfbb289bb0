"""Reading images from an uncompressed tar archive, without unpacking it."""

import os
import weakref
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.pipelines.index import PackedPaths, hash64

_SAMPLES, _SAMPLE_BYTES = 32, 4096


def archive_signature(descriptor: int) -> int:
    """Hash an open archive's size and evenly spread pieces of its content. A copy has the same hash."""
    size = os.fstat(descriptor).st_size
    pieces = (os.pread(descriptor, _SAMPLE_BYTES, size * index // _SAMPLES) for index in range(_SAMPLES))
    return hash64(b"%d " % size + b"".join(pieces))


class Archive:
    """An indexed archive. A process opens it once: `pread` has no file position for threads to share."""

    def __init__(self, path: str, signature: int) -> None:
        self.path, self.signature = path, signature
        self._descriptor: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Archive, (self.path, self.signature)  # a descriptor means nothing to another process

    def is_present(self) -> bool:
        """Return whether this process finds the indexed archive at `path`. Another node may not."""
        try:
            self._open()
        except UserError:
            return False
        return True

    def read(self, offset: int, size: int) -> bytes:
        content = os.pread(self._open(), size, offset)
        if len(content) < size:
            raise UserError(f"{self.path} was cut short while in use. Restore it, and run the command again.")
        return content

    def _open(self) -> int:
        if self._descriptor is not None:
            return self._descriptor
        try:
            with open(self.path, "rb", buffering=0) as file:
                if archive_signature(file.fileno()) != self.signature:
                    raise UserError(f"{self.path} was replaced while in use. Run the command again.")
                descriptor = os.dup(file.fileno())
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None
        # Threads that arrive together each open one. That needs no lock, which a fork could inherit held.
        weakref.finalize(self, os.close, descriptor)
        self._descriptor = descriptor
        return descriptor


class MemberPath(str):
    """The path `<archive>/<name>` of an image in an archive, which also knows where the image's bytes lie."""

    __slots__ = ("archive", "offset", "size")
    archive: Archive
    offset: int
    size: int

    def read(self) -> bytes:
        return self.archive.read(self.offset, self.size)


@dataclass(frozen=True, eq=False, repr=False)
class ArchivePaths(PackedPaths):
    """The paths of an archive's images, under the names that unpacking would give them."""

    archive: Archive
    extents: NDArray[np.int64]  # [N, 2]: each image's offset in the archive, and its size

    def __getitem__(self, rows: Any) -> Any:
        """Return a `MemberPath` for an integer, and an `ArchivePaths` for a slice or an array."""
        extents = self.extents[rows]
        if extents.ndim == 2:
            return replace(self, spans=self.spans[rows], extents=extents)
        path = MemberPath(super().__getitem__(rows))
        path.archive, (path.offset, path.size) = self.archive, extents.tolist()
        return path
