"""ImageNet from its two archives, against the unpacked tree."""

import errno
import fcntl
import io
import os
import pickle
import shutil
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from small_imagenet import SUBSET, TRAIN, VAL, WNIDS, write_tree

from cpns.configs.errors import UserError
from cpns.pipelines.datasets import tar_cache
from cpns.pipelines.datasets.base import load_dataset
from cpns.pipelines.datasets.folders import find_images
from cpns.pipelines.decode import read_file
from photos import pack_imagenet, write_tar


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return write_tree(tmp_path_factory.mktemp("tree"))


@pytest.fixture(scope="module")
def packed(tree, tmp_path_factory):
    return pack_imagenet(tree, tmp_path_factory.mktemp("packed"))


@pytest.fixture
def root(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "root")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/cpns"


@pytest.fixture
def scans(monkeypatch):
    monkeypatch.setattr(tar_cache, "scan_archive", scan := Mock(wraps=tar_cache.scan_archive))
    return scan


def contents(dataset):
    return dataset.class_names, [
        (Path(path).name, label, read_file(path))
        for images in (dataset.train, dataset.test)
        for path, label in zip(images.paths, images.labels, strict=True)
    ]


def tar(members):
    return write_tar(io.BytesIO(), members).getvalue()


def members_of(archive):
    return {os.path.relpath(path, archive): read_file(path) for path in find_images([archive])}


@pytest.fixture
def small(tmp_path):
    """An archive of two classes."""
    inner = [(f"{name}.tar", tar([("y.JPEG", name.encode()), ("x.JPEG", b"x" * 600)])) for name in "ba"]
    (tmp_path / "small.tar").write_bytes(tar(inner))
    return tmp_path / "small.tar"


SMALL = {"a/x.JPEG": b"x" * 600, "a/y.JPEG": b"a", "b/x.JPEG": b"x" * 600, "b/y.JPEG": b"b"}


def test_unsorted_archives_give_the_trees_images_in_the_trees_order(tree, root):
    with tarfile.open(root / TRAIN) as archive:
        assert archive.getnames() != sorted(archive.getnames())
    before = sorted(root.iterdir())
    for name, classes in (("imagenet1k", WNIDS), ("imagenet100", SUBSET)):
        found, expected = load_dataset(name, root), load_dataset(name, tree)
        assert contents(found) == contents(expected) and found.class_names == classes
        assert np.array_equal(found.train.keys(), expected.train.keys())
    assert sorted(root.iterdir()) == before
    assert contents(pickle.loads(pickle.dumps(found))) == contents(expected)  # as another rank gets it


@pytest.mark.parametrize("unpacked", ["train", "val"])
@pytest.mark.parametrize("keep_its_archive", [False, True])
def test_an_unpacked_split_is_read_beside_the_other_ones_archive(tree, root, unpacked, keep_its_archive):
    (root / unpacked).symlink_to(tree / unpacked)
    if not keep_its_archive:
        (root / f"ILSVRC2012_img_{unpacked}.tar").unlink()
    dataset = load_dataset("imagenet1k", root)
    assert contents(dataset) == contents(load_dataset("imagenet1k", tree))
    in_archive = [".tar/" in images.paths[0] for images in (dataset.train, dataset.test)]
    assert in_archive == [unpacked != "train", unpacked != "val"]


def test_unpacking_that_was_given_up_does_not_hide_the_archives(tree, root):
    shutil.copytree(tree / "train" / WNIDS[0], root / "train" / WNIDS[0])
    (root / "val").mkdir()
    (root / VAL).rename(root / "val" / VAL)  # the usual scripts begin so
    assert contents(load_dataset("imagenet1k", root)) == contents(load_dataset("imagenet1k", tree))


@pytest.mark.parametrize(
    ("removed", "message"), [("val.txt", "no label file was found"), (VAL, f"no file .*{VAL}")]
)
def test_a_missing_file_is_named_before_the_training_archive_is_indexed(root, scans, removed, message):
    (root / removed).unlink()
    with pytest.raises(UserError, match=message):
        load_dataset("imagenet1k", root)
    assert TRAIN not in str(scans.call_args_list)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("train/n1/a.JPEG", b"a")], "holds 0 archives of classes"),
        ([(f"{wnid}.tar", tar([])) for wnid in WNIDS], "no images in n00000000.tar"),
    ],
    ids=["packed tree", "empty classes"],
)
def test_another_archive_under_the_training_archives_name_is_refused(root, members, message):
    (root / TRAIN).write_bytes(tar(members))
    with pytest.raises(UserError, match=message):
        load_dataset("imagenet1k", root)


@pytest.mark.parametrize("name", [TRAIN, VAL])
def test_an_archive_that_is_cut_short_after_it_was_indexed_is_named(root, name):
    load_dataset("imagenet1k", root)
    os.truncate(root / name, (root / name).stat().st_size // 2)
    with pytest.raises(UserError, match=f"{name} is cut short"):
        load_dataset("imagenet1k", root)


def test_a_cut_is_found_wherever_it_falls(small):
    with tarfile.open(small) as archive:
        archive.getmembers()
        closing_blocks = archive.offset
    for size in range(closing_blocks + 256, -1, -256):  # between members, and in headers and contents
        os.truncate(small, size)
        with pytest.raises(UserError, match=r"small\.tar is cut short"):
            find_images([small])


@pytest.mark.parametrize("filler", [b"\0", b"?"], ids=["a download's hole", "noise"])
@pytest.mark.parametrize("header", [b"a.tar", b"y.JPEG", b"x.JPEG"])
def test_a_lost_header_does_not_pass_for_the_end(small, header, filler):
    content = small.read_bytes()
    start = content.index(header)
    small.write_bytes(content[:start] + filler * 512 + content[start + 512 :])
    with pytest.raises(UserError, match=r"small\.tar is .*damaged"):
        find_images([small])


def test_a_download_that_reserved_its_space_and_stopped_is_refused(small):
    content = small.read_bytes()
    small.write_bytes(content[: content.index(b"a.tar")] + bytes(2**21))
    with pytest.raises(UserError, match="incomplete"):
        find_images([small])


def test_an_inner_archive_that_is_cut_short_is_named(small):
    inner = tar([("x.JPEG", b"x" * 600)])
    small.write_bytes(tar([("a.tar", inner[:1024]), ("b.tar", inner)]))
    with pytest.raises(UserError, match=r"a\.tar in .*small\.tar is cut short"):
        find_images([small])


def test_a_compressed_archive_is_refused(small):
    tarfile.open(small, "w:gz").close()
    with pytest.raises(UserError, match="no uncompressed tar"):
        find_images([small])


@pytest.mark.parametrize("form", ["gnu", "pax"])
def test_what_the_tar_command_writes_is_read_as_it_would_unpack(tmp_path, form):
    (folder := tmp_path / "files").mkdir()
    files = {"é.JPEG": b"accent", "long" * 40 + ".JPEG": b"long", "new.JPEG": b"old"}
    for name, content in (files | {"._é.JPEG": b"junk", "README": b"text"}).items():
        (folder / name).write_bytes(content)
    os.link(folder / "é.JPEG", folder / "same.JPEG")
    command = ["tar", f"--format={form}", "-C", folder, "-f", archive := tmp_path / "a.tar"]
    subprocess.run([*command, "-c", "."], check=True)
    (folder / "new.JPEG").write_bytes(b"new")
    subprocess.run([*command, "-r", "new.JPEG"], check=True)
    assert members_of(archive) == files | {"same.JPEG": b"accent", "new.JPEG": b"new"}
    (folder / "link.JPEG").symlink_to("new.JPEG")
    subprocess.run([*command, "-r", "link.JPEG"], check=True)
    with pytest.raises(UserError, match=r"link\.JPEG as a link"):
        find_images([archive])


def test_a_class_or_an_image_in_an_archive_can_be_named(small):
    found = find_images([small / "b", small / "a/y.JPEG"])
    assert found == [f"{small}/{name}" for name in ("b/x.JPEG", "b/y.JPEG", "a/y.JPEG")]
    with pytest.raises(UserError, match="no image"):
        find_images([small / "a/y"])


def test_the_index_is_built_once_and_follows_a_moved_archive(small, scans, cache, monkeypatch):
    assert members_of(small) == SMALL
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    assert members_of(small.rename(small.with_name("moved.tar"))) == SMALL
    assert scans.call_count == len(list(cache.glob("*.npz"))) == 1


def test_copies_share_a_cache_file_without_evicting_each_other(small, scans, cache):
    os.utime(copy := Path(shutil.copy(small, small.with_name("copy.tar"))), (0, 0))
    assert [members_of(archive) for archive in (small, copy, small, copy)] == [SMALL] * 4
    assert (scans.call_count, len(list(cache.glob("*.npz")))) == (2, 1)


def test_an_archive_replaced_by_one_of_the_same_size_and_time_is_indexed_again(tree, root):
    load_dataset("imagenet1k", root)
    before = (root / TRAIN).stat()
    pack_imagenet(tree, root, seed=1)
    os.utime(root / TRAIN, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (root / TRAIN).stat().st_size == before.st_size
    assert contents(load_dataset("imagenet1k", root)) == contents(load_dataset("imagenet1k", tree))


def test_a_change_that_the_signature_misses_is_found_by_the_archives_time(small, cache):
    for time, content in enumerate([b"short", b"a little longer"]):
        small.write_bytes(tar([("a.JPEG", bytes(20_000)), ("b.JPEG", content), ("c.JPEG", bytes(10**6))]))
        os.utime(small, (time, time))
        assert members_of(small)["b.JPEG"] == content
    assert len(list(cache.glob("*.npz"))) == 1  # so the signatures were equal


def test_an_archive_that_changes_while_in_use_is_named(small):
    (opened, *_), (unopened, *_) = find_images([small / "b/y.JPEG"]), find_images([small])
    assert read_file(opened) == b"b"
    os.truncate(small, 512)
    for path, message in ((opened, "cut short"), (unopened, "replaced")):
        with pytest.raises(UserError, match=f"small.tar was {message} while in use"):
            read_file(path)


@pytest.mark.parametrize(
    "spoil",
    [lambda _: b"", lambda whole: whole[:-40], lambda whole: whole[:90] + bytes(20) + whole[110:]],
    ids=["empty", "cut", "overwritten"],
)
def test_a_damaged_cache_is_built_again(small, scans, cache, spoil):
    members_of(small)
    (file,) = cache.glob("*.npz")
    file.write_bytes(spoil(file.read_bytes()))
    assert members_of(small) == members_of(small) == SMALL
    assert scans.call_count == 2


def test_a_cache_that_cannot_be_written_only_warns(small, cache, caplog):
    cache.parent.write_text("a file in the folder's place stops root too")
    assert members_of(small) == SMALL
    assert "XDG_CACHE_HOME" in caplog.text


def test_a_cache_without_locks_is_kept(small, scans, monkeypatch):
    monkeypatch.setattr(
        fcntl, "flock", flock := Mock(side_effect=OSError(errno.ENOLCK, "No locks available"))
    )
    assert members_of(small) == members_of(small) == SMALL
    assert flock.called and scans.call_count == 1


def test_jobs_that_start_together_build_the_index_once(small, scans):
    start, scan = threading.Barrier(3), scans._mock_wraps
    scans.side_effect = lambda path: (threading.Event().wait(0.2), scan(path))[1]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: (start.wait(), members_of(small))[1], range(3))) == [SMALL] * 3
    assert scans.call_count == 1
