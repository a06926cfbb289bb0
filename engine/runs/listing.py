"""Lists a dataset once for all ranks, since that can take a million calls to a shared file system."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cpns.configs.errors import UserError
from cpns.engine.runtime.launcher import read_placement
from cpns.engine.runtime.long_work import run_long_work
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.archives import ArchivePaths
from cpns.pipelines.index import Dataset, ImageSet, PackedPaths


def load_on_ranks(load: Callable[[], Dataset], root: Path, ranks: Ranks) -> Dataset:
    """List the dataset on the first rank, and again on any node that holds it in another way."""
    dataset = run_long_work(ranks, load, on_this_rank=ranks.is_main)
    listed_at, first = ranks.broadcast_object((root.absolute(), dataset))
    assert first is not None
    is_shared = ranks.is_main or (
        listed_at == root.absolute() and _is_here(first.train) and _is_here(first.test)
    )
    if not ranks.all_max(int(not is_shared))[0]:
        return first

    def load_local() -> Dataset:
        local = load()
        if not _has_same_images(local, first):
            raise UserError(f"{root} on this node holds other files than {listed_at} on the first one.")
        return local

    # A node's first rank goes ahead, so that the others find an archive's index in the cache.
    leads = read_placement().local_rank == 0
    ahead = run_long_work(ranks, load_local, on_this_rank=not is_shared and leads)
    behind = run_long_work(ranks, load_local, on_this_rank=not is_shared and not leads)
    return ahead or behind or first


def _is_here(images: ImageSet) -> bool:
    """Return whether this node has these files. Its disk may hold a truncated or an unpacked copy."""
    if isinstance(images.paths, ArchivePaths):
        return images.paths.archive.is_present()
    if isinstance(images.paths, PackedPaths) and images.paths:
        return os.path.lexists(images.paths[0])
    return True


def _has_same_images(local: Dataset, first: Dataset) -> bool:
    test_keys = (local.test.keys(), local.test.keys_in_other_layout(local.class_names))
    return np.array_equal(local.train.keys(), first.train.keys()) and any(
        np.array_equal(keys, first.test.keys()) for keys in test_keys
    )
