"""An archive's index, built once and kept in the user's cache, since the data's folder is often read-only.

A cache file is named after the archive's signature, so that copies share it. The signature samples the
content, so the file also lists the modification times of the copies that were scanned to give this index.
"""

import logging
import os
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from cpns.configs.errors import UserError
from cpns.pipelines.archives import Archive, ArchivePaths, archive_signature
from cpns.pipelines.datasets.tar_scan import TarIndex, scan_archive
from cpns.pipelines.locking import locked

log = logging.getLogger("cpns")
_VERSION = 1


def list_archive(path: Path) -> tuple[ArchivePaths, dict[str, range]]:
    """Return the archive's images, and the rows of those in each of its inner archives."""
    location = os.path.abspath(path)
    try:
        with open(location, "rb", buffering=0) as file:
            archive = Archive(location, archive_signature(file.fileno()))
            modified = os.fstat(file.fileno()).st_mtime_ns
        index = _cached_index(archive, modified)
    except OSError as error:
        raise UserError(f"Cannot read {location}: {error.strerror}.") from None
    ends, edges = index.lengths.cumsum(), [0, *index.counts.cumsum().tolist()]
    spans = np.stack([ends - index.lengths, ends], axis=1)
    paths = ArchivePaths(os.path.join(location, ""), index.names.tobytes(), spans, archive, index.extents)
    return paths, {name: range(*edges[row : row + 2]) for row, name in enumerate(index.folders.tolist())}


def _cached_index(archive: Archive, modified: int) -> TarIndex:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cpns"
    file = folder / f"tar-index-v{_VERSION}-{archive.signature:016x}.npz"
    stored, times = _read(file)
    if stored and modified in times:
        return stored
    with ExitStack() as stack:
        # The lock only saves work when jobs start together, and `_write` reports a folder that is read-only.
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(file.with_suffix(".lock")))
        stored, times = _read(file)
        if stored and modified in times:
            return stored
        log.info("Indexing %s. This can take minutes, and is kept in %s.", archive.path, folder)
        index = scan_archive(archive.path)
        is_copy = stored is not None and all(map(np.array_equal, stored, index))
        _write(file, index, [*times, modified] if is_copy else [modified])
    return index


def _read(file: Path) -> tuple[TarIndex | None, list[int]]:
    try:
        with file.open("rb") as content, np.load(content, allow_pickle=False) as arrays:
            return TarIndex(*(arrays[name] for name in TarIndex._fields)), arrays["times"].tolist()
    except Exception:  # absent or damaged: zip's checksums find that, and it shows as many kinds of exception
        return None, []


def _write(file: Path, index: TarIndex, times: list[int]) -> None:
    partial = file.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as content:
            np.savez_compressed(content, times=np.array(times, np.int64), **index._asdict())
        partial.replace(file)
    except OSError as error:
        log.warning(
            "Cannot keep the index in %s (%s), so the next start builds it again. "
            "XDG_CACHE_HOME can name another folder.",
            *(file.parent, error.strerror),
        )
    finally:
        with suppress(OSError):
            partial.unlink()
