"""Lists ImageNet on every rank: `listing_on_ranks.py FOLDER ROOT...`, with this node's root for each case."""

import errno
import fcntl
import json
import os
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import Mock

from torch.distributed.distributed_c10d import _set_pg_timeout

from cpns.configs.errors import UserError
from cpns.engine.runs.listing import load_on_ranks
from cpns.engine.runtime.ranks import join_ranks
from cpns.pipelines.datasets import tar_cache
from cpns.pipelines.datasets.base import load_dataset
from cpns.pipelines.datasets.tar_scan import scan_archive
from cpns.pipelines.decode import read_file
from cpns.pipelines.index import hash64

TIMEOUT = 10  # seconds
# As on the nodes' own disks, this one path leads each node to its own files.
ROOT = Path("/proc/self/cwd")


def slow_scan(path):
    index = scan_archive(path)
    time.sleep(TIMEOUT + 2 if "train" in path else 0)
    return index


def list_on_all(root, ranks):
    os.chdir(root)
    tar_cache.scan_archive = scans = Mock(side_effect=slow_scan)
    try:
        dataset = load_on_ranks(partial(load_dataset, "imagenet1k", ROOT), ROOT, ranks)
    except UserError as error:
        return {"scans": scans.call_count, "error": str(error)}
    images = (read_file(path) for images in (dataset.train, dataset.test) for path in images.paths)
    return {"scans": scans.call_count, "digest": hash64(b"".join(images))}


if __name__ == "__main__":
    folder, *roots = map(Path, sys.argv[1:])
    os.environ["XDG_CACHE_HOME"] = str(folder / f"cache{os.environ['GROUP_RANK']}")
    fcntl.flock = Mock(side_effect=OSError(errno.ENOLCK, "No locks available"))
    with join_ranks("cpu") as ranks:
        ranks.all_max(0)
        _set_pg_timeout(timedelta(seconds=TIMEOUT))
        cases = [list_on_all(root, ranks) for root in roots]
        (folder / f"rank{ranks.rank}.json").write_text(json.dumps(cases))
