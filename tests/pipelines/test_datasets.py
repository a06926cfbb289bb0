import hashlib
import io
import pickle
import shutil
import tarfile
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torchvision.datasets.cifar as torchvision_cifar
from PIL import Image
from scipy.io import savemat

from cpns.configs.errors import UserError
from cpns.pipelines.datasets import imagenet
from cpns.pipelines.datasets.base import load_dataset
from photos import write_tar

WNIDS = [f"n{number:08d}" for number in range(1000)]
SUBSET = sorted(WNIDS[rank] for rank in np.random.RandomState(1993).permutation(1000)[:100])
VAL = {f"ILSVRC2012_val_{row:08d}.JPEG": rank for row, rank in enumerate([894, 54, 0, 7, 54], start=1)}

_buffer = io.BytesIO()
Image.new("RGB", (8, 8), "red").save(_buffer, "JPEG")
JPEG = _buffer.getvalue()


def write(root, *names, content=JPEG):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def contents(dataset, split):
    images = getattr(dataset, split)
    pairs = zip(images.paths, images.labels, strict=True)
    return [(Path(path).name, dataset.class_names[label]) for path, label in pairs]


def test_digits_has_a_stratified_split_of_rgb_images(tmp_path):
    digits = load_dataset("digits", tmp_path / "unused")
    assert digits.class_names == list("0123456789")
    assert len(digits.train) + len(digits.test) == 1797
    assert digits.train.pixels.shape[1:] == (8, 8, 3) and digits.train.pixels.max() == 255
    np.testing.assert_allclose(np.bincount(digits.test.labels) / np.bincount(digits.train.labels), 0.25, 0.04)


def test_an_unknown_dataset_lists_the_known_ones(tmp_path):
    with pytest.raises(UserError, match="imagenet1k"):
        load_dataset("imagenet", tmp_path)


@pytest.fixture
def folders(tmp_path):
    write(tmp_path, "train/10/b.jpg", "train/10/a.JPG", "train/2/é 1.png", "train/zebra/deep/z.jpeg")
    write(tmp_path, "test/2/t.jpg", "test/zebra/u.jpg")
    return tmp_path


def test_classes_are_matched_by_name_when_the_test_split_lacks_one(folders, caplog):
    dataset = load_dataset("cifar100", folders)
    assert dataset.class_names == ["10", "2", "zebra"]
    train = [("a.JPG", "10"), ("b.jpg", "10"), ("é 1.png", "2"), ("z.jpeg", "zebra")]
    assert contents(dataset, "train") == train
    assert contents(dataset, "test") == [("t.jpg", "2"), ("u.jpg", "zebra")]
    assert "no images of 10" in caplog.text


def test_selection_keeps_paths_with_their_labels(folders):
    chosen = load_dataset("cifar100", folders).train.select([3, 0, 2]).select([1, 0])
    assert [Path(path).name for path in chosen.paths] == ["a.JPG", "z.jpeg"]
    assert chosen.labels.tolist() == [0, 2]


def test_junk_is_neither_image_nor_class(folders):
    before = load_dataset("cifar100", folders)
    junk = [".DS_Store", "Thumbs.db", "._x.jpg", "notes.txt", "__MACOSX/x.jpg", ".ipynb_checkpoints/x.jpg"]
    for place in ("train", "train/2", "test"):
        write(folders / place, *junk, content=b"junk")
    after = load_dataset("cifar100", folders)
    assert after.class_names == before.class_names and contents(after, "train") == contents(before, "train")


def test_links_to_files_and_folders_are_followed_but_not_in_circles(folders):
    (folders / "train/linked").symlink_to(folders / "test/2")
    (folders / "train/10/c.jpg").symlink_to(folders / "test/2/t.jpg")
    (folders / "train/10/loop").symlink_to(folders / "train/10")
    found = contents(load_dataset("cifar100", folders), "train")
    assert len(found) == 6 and {("c.jpg", "10"), ("t.jpg", "linked")} <= set(found)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "train/hollow").mkdir(), "hollow holds no images"),
        (lambda root: (root / "test").rename(root / "tests"), "folder .*test: No such"),
        (lambda root: write(root, "test/Zebra2/x.jpg"), "lack: Zebra2"),
    ],
    ids=["empty class", "missing split", "unknown class"],
)
def test_a_fault_in_the_folders_is_named_at_start(folders, spoil, message):
    spoil(folders)
    with pytest.raises(UserError, match=message):
        load_dataset("cifar100", folders)


def cifar_files():
    rows = {"data": np.arange(2 * 3072).astype(np.uint8).reshape(2, 3072), "fine_labels": [1, 0]}
    names = {"fine_label_names": ["apple", "bear"]}
    return {"train": pickle.dumps(rows), "test": pickle.dumps(rows), "meta": pickle.dumps(names)}


def test_cifar_is_downloaded_once_when_ranks_ask_together(tmp_path, monkeypatch):
    files, downloads, start = cifar_files(), [], threading.Barrier(3)
    checksums = {name: hashlib.md5(content).hexdigest() for name, content in files.items()}
    monkeypatch.setattr(torchvision_cifar.CIFAR100, "train_list", [["train", checksums["train"]]])
    monkeypatch.setattr(torchvision_cifar.CIFAR100, "test_list", [["test", checksums["test"]]])
    monkeypatch.setitem(torchvision_cifar.CIFAR100.meta, "md5", checksums["meta"])

    def download(url, root, **_):
        downloads.append(url)
        threading.Event().wait(0.2)  # leaves the others time to start a download of their own
        for name, content in files.items():
            write(Path(root), f"cifar-100-python/{name}", content=content)

    def rank(_):
        start.wait()
        return load_dataset("cifar100", tmp_path / "new")

    monkeypatch.setattr(torchvision_cifar, "download_and_extract_archive", download)
    with ThreadPoolExecutor(3) as pool:
        datasets = [*pool.map(rank, range(3)), load_dataset("cifar100", tmp_path / "new/cifar-100-python")]
    assert len(downloads) == 1
    for dataset in datasets:
        assert dataset.class_names == ["apple", "bear"] and dataset.train.labels.tolist() == [1, 0]
        assert dataset.test.pixels.shape == (2, 32, 32, 3) and dataset.test.pixels[0, 0, 1, 0] == 1


def test_unofficial_cifar_files_are_not_unpickled_and_a_failed_download_says_what_to_do(
    tmp_path, monkeypatch
):
    def offline(*_, **__):
        raise urllib.error.URLError("no route")

    for name, content in cifar_files().items():
        write(tmp_path, f"cifar-100-python/{name}", content=content)
    monkeypatch.setattr(torchvision_cifar, "download_and_extract_archive", offline)
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(UserError, match=r"(?s)no route.*cifar-100-python.tar.gz"):
        load_dataset("cifar100", tmp_path)


@pytest.fixture(scope="module")
def full_train(tmp_path_factory):
    train = tmp_path_factory.mktemp("train")
    write(train, *(f"{wnid}/{wnid}_1.JPEG" for wnid in WNIDS))
    return train


@pytest.fixture
def flat(tmp_path, full_train):
    (tmp_path / "train").symlink_to(full_train)
    write(tmp_path / "val", *VAL)
    return tmp_path


def test_imagenet_class_folders_and_the_subset_taken_from_them(tmp_path, full_train):
    for split in ("train", "val"):
        (tmp_path / split).symlink_to(full_train)
    for name, wnids in (("imagenet1k", WNIDS), ("imagenet100", SUBSET)):
        dataset = load_dataset(name, tmp_path)
        assert dataset.class_names == wnids
        assert contents(dataset, "train") == contents(dataset, "test") == [(f"{w}_1.JPEG", w) for w in wnids]
    assert {WNIDS[54], WNIDS[7], WNIDS[894]} <= set(SUBSET)


def devkit(root):
    data = root / "ILSVRC2012_devkit_t12/data"
    data.mkdir(parents=True)
    synsets = np.array(list(enumerate(reversed(WNIDS), start=1)), [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(data / "meta.mat", {"synsets": synsets[:, None]})
    (data / "ILSVRC2012_validation_ground_truth.txt").write_text(
        "".join(f"{1000 - r}\n" for r in VAL.values())
    )


def devkit_archive(root):
    devkit(root / "elsewhere")
    with tarfile.open(root / "ILSVRC2012_devkit_t12.tar.gz", "w:gz") as archive:
        archive.add(root / "elsewhere/ILSVRC2012_devkit_t12", "ILSVRC2012_devkit_t12")


def kaggle(root):
    home = root / "ILSVRC/Data/CLS-LOC"
    home.mkdir(parents=True)
    for split in ("train", "val"):
        (root / split).rename(home / split)
    lines = [f"{file[:-5]},{WNIDS[rank]} 1 2 3 4 {WNIDS[rank]} 5 6 7 8 \n" for file, rank in VAL.items()]
    (root / "LOC_val_solution.csv").write_text("ImageId,PredictionString\n" + "".join(reversed(lines)))


def numbered_list(root):
    (root / "val.txt").write_text("".join(f"{file} {rank}\n" for file, rank in VAL.items()))


def list_saved_on_windows(root):
    lines = "".join(f"val/{file}\t{WNIDS[rank]}\r\n\r\n" for file, rank in VAL.items())
    (root / "val_map.txt").write_bytes(lines.encode("utf-8-sig"))


@pytest.mark.parametrize("packed", [False, True], ids=["folder", "archive"])
@pytest.mark.parametrize("add_labels", [devkit, devkit_archive, kaggle, numbered_list, list_saved_on_windows])
def test_a_flat_val_is_read_through_its_label_file(flat, add_labels, packed, monkeypatch):
    add_labels(flat)
    if packed:
        monkeypatch.setenv("XDG_CACHE_HOME", str(flat / "cache"))
        shutil.rmtree(next(flat.glob("**/val")))
        with open(flat / "ILSVRC2012_img_val.tar", "wb") as file:
            write_tar(file, [(name, JPEG) for name in reversed(VAL)])
    expected = {(file, WNIDS[rank]) for file, rank in VAL.items()}
    assert set(contents(load_dataset("imagenet1k", flat), "test")) == expected
    in_subset = {pair for pair in expected if pair[1] in SUBSET}
    assert set(contents(load_dataset("imagenet100", flat), "test")) == in_subset != expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no label file was found.*LOC_val_solution.csv"),
        ("ILSVRC2012_val_00000001.JPEG 490\n", "devkit's order"),
        ("ILSVRC2012_val_00000001.JPEG 65\n", "no label for ILSVRC2012_val_00000002"),
        ("a.JPEG 1\na.JPEG 2\n", "line 2"),
        ("490\n361\n", "line 1"),
        ("a.JPEG 1\nb.JPEG snake\n", "'snake'"),
        ("".join(f"{file} n99999999\n" for file in VAL), "lacks: n99999999"),
    ],
    ids=["none", "devkit numbers", "incomplete", "contradictory", "one column", "no wnid", "unknown wnid"],
)
def test_a_flat_val_without_usable_labels_says_what_to_do(flat, text, message):
    if text:
        (flat / "val.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        load_dataset("imagenet1k", flat)


def test_a_folder_of_100_classes_must_be_the_right_subset(tmp_path, monkeypatch):
    write(tmp_path, *(f"{split}/{wnid}/x.JPEG" for split in ("train", "val") for wnid in SUBSET))
    with pytest.raises(UserError, match="other classes"):
        load_dataset("imagenet100", tmp_path)
    with pytest.raises(UserError, match="has 100 class folders"):
        load_dataset("imagenet1k", tmp_path)
    monkeypatch.setattr(imagenet, "IMAGENET100_DIGEST", hashlib.sha256(" ".join(SUBSET).encode()).hexdigest())
    assert load_dataset("imagenet100", tmp_path).class_names == SUBSET


@pytest.mark.parametrize("name", ["imagenet1k", "cub200"])
def test_a_missing_root_is_named(name, tmp_path):
    with pytest.raises(UserError, match=r"nowhere.*data\.root"):
        load_dataset(name, tmp_path / "nowhere")


@pytest.fixture
def cub(tmp_path):
    home = tmp_path / "CUB_200_2011"
    files = ["002.Wren/b.jpg", "001.Auk/c.jpg", "002.Wren/a.jpg", "001.Auk/d.jpg"]
    write(home / "images", *files)
    (home / "images.txt").write_text("".join(f"{row} {file}\n" for row, file in enumerate(files, start=1)))
    (home / "classes.txt").write_bytes("2 002.Wren\r\n1 001.Auk\r\n\r\n".encode("utf-8-sig"))
    (home / "image_class_labels.txt").write_text("4 1\n3 2\n2 1\n1 2\n")
    (home / "train_test_split.txt").write_text("1 1\n2 0\n3 1\n4 1\n")
    return home


def test_cub_follows_its_text_files_from_either_root(cub):
    for root in (cub, cub.parent):
        dataset = load_dataset("cub200", root)
        assert contents(dataset, "train") == [
            ("d.jpg", "001.Auk"),
            ("a.jpg", "002.Wren"),
            ("b.jpg", "002.Wren"),
        ]
        assert contents(dataset, "test") == [("c.jpg", "001.Auk")]


def test_cub_names_a_missing_image_and_a_missing_entry(cub, caplog):
    (cub / "images/001.Auk/c.jpg").unlink()
    assert len(load_dataset("cub200", cub).test) == 0 and "c.jpg" in caplog.text
    (cub / "train_test_split.txt").write_text("1 1\n")
    with pytest.raises(UserError, match=r"train_test_split\.txt .* image 2, 3, 4"):
        load_dataset("cub200", cub)
