"""Datasets as people publish them give the labels that were meant, or the settings that choose."""

import csv
import json
import random
import shlex
from pathlib import Path

import pytest

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.image_folder import load_folder
from listed import ROWS, csv_text, examples, place, put, read

AWKWARD = [
    "<b>x</b>",
    "=1+1",
    "${x}",
    '6"',
    "6'",
    "a_b%",
    "NA",
    "007",
    "7",
    "café",
    "hot dog",
    "a, b",
    "null",
]
AWKWARD += ["train", "test_tube"]


def readings(root):
    """Follow each setting that the refusal prints, as a shell would pass it."""
    with pytest.raises(UserError) as refusal:
        load_folder(root)
    found = {}
    for line in str(refusal.value).splitlines()[3::2]:
        (setting,) = shlex.split(line)
        key, value = setting.removeprefix("data.").split("=", 1)
        is_root = key == "root"
        found[Path(value).name] = read(Path(value)) if is_root else read(root, **{key: value})
    return found


def unsplit(rows):
    return [(number, name, "") for number, name, _ in rows]


def of(rows, split):
    return [row[:2] for row in rows if row[2] == split]


def folders(pattern, *splits):
    return lambda root, rows, rng: place(root, rows, pattern, *splits) and root


def one_table(root, rows, rng):
    header = [
        rng.choice(names)
        for names in (["path", "File Name", "bild"], ["label", "Breed", "种类"], ["split", "set"])
    ]
    suffix, delimiter = rng.choice([("csv", ","), ("CSV", ";"), ("tsv", "\t"), ("txt", ","), ("csv", "|")])
    cut = rng.choice(
        [
            str,
            lambda p: Path(p).name,
            lambda p: Path(p).stem,
            lambda p: p.replace("/", "\\"),
            lambda p: f"/kaggle/input/{p}",
        ]
    )
    cells = [header] * rng.randrange(2) + [
        (cut(p), *rest) for p, *rest in place(root, rows, "my pics/{n}.jpg")
    ]
    order, quoting = rng.sample(range(3), 3), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    text = csv_text([[row[i] for i in order] for row in cells], delimiter=delimiter, quoting=quoting)
    return rng.choice([root, put(root, f"labels.{suffix}", rng.choice(["", "\ufeff"]) + text)])


def kaggle(root, rows, rng):
    """Each split numbers its images from 0, and the ids have neither folder nor suffix."""
    for split in ("train", "test"):
        own = list(enumerate(of(rows, split)))
        for index, (number, _) in own:
            put(root, f"{split}_images/{index}.png", number)
        put(root, f"{split}.csv", csv_text([("id", "species"), *((i, name) for i, (_, name) in own)]))
    put(root, "sample_submission.csv", csv_text([("id", "species"), *((i, rows[i][1]) for i in range(4))]))
    return rng.choice([root, root / "train.csv"])


def pandas(root, rows, rng):
    cells = [
        (i, p, c, 200 + i % 3, i % 5, s == "test")
        for i, (p, c, s) in enumerate(place(root, rows, "img/{n}.jpg"))
    ]
    return put(root, "frame.csv", csv_text([("", "x", "y", "width", "kfold", "is_valid"), *cells]))


def roboflow(root, rows, rng):
    names = sorted({name for _, name, _ in rows})
    paths = place(root, rows, "{s}/{n}_jpg.rf.0a.jpg", test="valid")
    for folder, split in (("train", "train"), ("valid", "test")):
        cells = [(Path(p).name, *(int(c == name) for name in names)) for p, c in of(paths, split)]
        put(root, f"{folder}/_classes.csv", csv_text([("filename", *names), *cells]))
    put(root, "README.roboflow.txt", "This dataset was exported\n\nIt includes 18 images, in 3 classes.")
    return rng.choice([root, root / "train/_classes.csv"])


def hugging_face(root, rows, rng):
    paths, kind = place(root, rows, "data/{s}/{n}.png"), rng.choice(["csv", "jsonl"])
    for split in ("train", "test"):
        cells = [(Path(p).name, c, f"photo {p}") for p, c in of(paths, split)]
        header = ("file_name", "kind", "caption")
        lines = "\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in cells)
        put(root, f"data/{split}/metadata.{kind}", lines if kind == "jsonl" else csv_text([header, *cells]))
    return rng.choice([root, root / f"data/train/metadata.{kind}"])


def caffe(root, rows, rng):
    paths = place(root, rows, "images/{n}.jpg")
    form, gap = rng.choice(["{}.txt", "sketch_{}.txt", "{}list.txt", "meta/{}.txt"]), rng.choice(" \t")
    for split in ("train", "test"):
        put(root, form.format(split), "".join(f"{p}{gap}{c}\r\n" for p, c in of(paths, split)))
    put(root, form.format("val"), "")
    return rng.choice([root, root / form.format("train")])


def three_fields(root, rows, rng):
    return put(root, "all.txt", "\n".join(map(" ".join, place(root, rows, "images/{n}.jpg"))))


def json_list(root, rows, rng):
    records = [{"image": p, "labels": [c], "subset": s} for p, c, s in place(root, rows, "{n}.jpg")]
    return rng.choice([root, put(root, "labels.json", json.dumps(records, indent=1))])


def one_table_for_split_folders(root, rows, rng):
    paths = place(root, rows, "{s}/{n}.jpg")
    return put(
        root, "labels.csv", csv_text([("image", "class"), *((Path(p).name, c) for p, c, _ in paths)])
    ).parent


def lists_of_paths(root, rows, rng):
    paths = place(root / "Images", rows, "{c}/{n}.jpg")
    for split in ("train", "test"):
        put(root, f"{split.title()}Images.txt", "\n".join(p for p, _ in of(paths, split)))
    return root


def labelled_test_folder(root, rows, rng):
    place(root, [row for row in rows if row[2] == "train"], "Train/{c}/{n}.png")
    paths = place(root, [row for row in rows if row[2] == "test"], "Test/{n}.png")
    return put(root, "Test.csv", csv_text([("Path", "ClassId"), *of(paths, "test")])).parent


TABLES = [one_table, kaggle, pandas, roboflow, hugging_face, caffe, three_fields, json_list]
TABLES += [one_table_for_split_folders]
LAYOUTS = {layout.__name__: layout for layout in (*TABLES, lists_of_paths, labelled_test_folder)} | {
    "splits": folders("{s}/{c}/{n}.jpg"),
    "capitals": folders("archive/{s}/{c}/{n}.JPG", "Training", "Testing"),
    "doubled": folders("{s}/{s}/{c}/{n}.jpg", "seg_train", "seg_test"),
    "images in splits": folders("{s}/images/{c}/{n}.jpg", "TrainSet", "ValSet"),
    "splits in classes": folders("{c}/{s}/{n}.jpg"),
    "folds in splits": folders("{s}/fold_{n}/{c}/{n}.jpg"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_spelling_gives_the_same_images_and_labels(tmp_path, layout):
    for seed in range(60 if layout == "one_table" else 12):
        rng, write = random.Random(seed), LAYOUTS[layout]
        rows = examples(rng.sample([name for name in AWKWARD if write in TABLES or "/" not in name], 3))
        root = write(tmp_path / str(seed), rng.sample(rows, len(rows)), rng)
        assert read(root) == rows, seed


def test_inches_and_feet_stay_two_classes_in_a_plain_list(tmp_path):
    rows = examples(['6"', "6'", "6"])
    put(tmp_path, "list.txt", "\n".join(f"{p} {c}" for p, c, _ in place(tmp_path, rows, "{n}.jpg")))
    assert read(tmp_path / "list.txt") == unsplit(rows)


@pytest.mark.parametrize(
    "names", [("class 1", "class 2"), ("Boeing 737", "Airbus 320"), ("toy train", "steam train")]
)
def test_a_label_of_several_words_stays_whole(tmp_path, names):
    put(
        tmp_path, "list.txt", "\n".join(f"{p} {c}" for p, c, _ in place(tmp_path, examples(names), "{n}.jpg"))
    )
    assert read(tmp_path / "list.txt") == unsplit(examples(names))


@pytest.mark.parametrize("test_table", ["", "image_id\n90.jpg\n91.jpg", "image_id,label\n90.jpg,0\n91.jpg,0"])
def test_a_competitions_test_images_have_no_labels(tmp_path, test_table):
    paths = place(tmp_path, ROWS, "train_images/{n}.jpg")
    put(tmp_path, "train.csv", csv_text([("image_id", "label"), *((Path(p).name, c) for p, c, _ in paths)]))
    place(tmp_path, [(90, "", ""), (91, "", "")], "test_images/{n}.jpg")
    put(tmp_path, "test.csv", test_table)
    assert read(tmp_path) == read(tmp_path / "train.csv") == unsplit(ROWS)


@pytest.mark.parametrize("test", ["test/9.jpg", "test/unknown/9.jpg", "test1/test1/9.jpg", "pred/9.jpg"])
def test_a_test_folder_without_labels_is_left_alone(tmp_path, test):
    place(tmp_path, ROWS, "train/{c}/{n}.jpg")
    put(tmp_path, test, 99)
    assert read(tmp_path) == unsplit(ROWS)


def test_a_list_beside_parts_gives_the_labels(tmp_path):
    lines = [f"{put(tmp_path, f'part{n % 2}/{n}.jpg', n).relative_to(tmp_path)} {c}" for n, c, _ in ROWS]
    put(tmp_path, "train.txt", "\n".join(lines))
    assert read(tmp_path) == unsplit(ROWS)


@pytest.mark.parametrize(
    "pattern",
    [
        *("fold{p}/{c}", "Fold_{p}/images/{c}", "{c}/batch{p}", "{c}/images", "{c}/clip_{c}{p}"),
        *("{c}/site_{p}", "{c}/2024-05-1{p}", "{c}/2024051{p}", "{c}/10{p}APPLE"),
    ],
)
def test_folds_and_recordings_are_no_classes(tmp_path, pattern):
    for number, name, _ in ROWS:
        put(tmp_path, f"{pattern.format(p=number % 2, c=name)}/{number}.jpg", number)
    assert read(tmp_path) == unsplit(ROWS)


def test_masks_and_other_text_files_are_not_learnt(tmp_path):
    place(tmp_path, ROWS, "{c}/images/{n}.jpg")
    place(tmp_path, ROWS, "{c}/masks/{n}.jpg")
    put(tmp_path, "classes.txt", "0 ant\n1 bee\n2 cat")
    put(tmp_path, "notes.txt", "Taken in May, by hand.\nSee 1.jpg first")
    assert read(tmp_path) == unsplit(ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("prices.csv", "item,price\ncafé,3".encode("cp1252")),
        ("prices.csv", "item,price\ntea,3".encode("utf-16")),
        ("sizes.csv", b'item,size\n"big" box,3'),
        ("events.jsonl", b'{"a": 1}\n{"a":'),
        ("labels.json", b'["ant", "bee", "cat"]'),
        ("removed.csv", b"file,reason\n90.jpg,blurry\n91.jpg,dark\n92.jpg,dark"),
        ("sources.csv", b"url,query\nhttp://host/a.jpg,ants\nhttp://host/b.jpg,ants"),
        ("retake.txt", b"ant/0.jpg blurry\nbee/6.jpg blurry"),
        ("training_log.csv", b"epoch,lr\n1,3\n2,3\n3,1\n4,1"),
        ("labels.csv", b"file,label\nant/0.jpg,ant\nant/deleted.jpg,ant\nbee/6.jpg,bee"),
    ],
)
def test_class_folders_are_read_beside_a_file_that_gives_no_other_labels(tmp_path, name, content):
    place(tmp_path, ROWS, "{c}/{n}.jpg")
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path) == unsplit(ROWS)


@pytest.mark.parametrize("suffix", ["", ".jpg"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_table_of_the_images_is_not_passed_over_for_being_unreadable(tmp_path, suffix, encoding):
    for number, _, _ in ROWS:
        put(tmp_path, f"{['Oslo', 'Rome'][number % 2]}/{number}.jpg", number)
    text = csv_text([("id", "espèce"), *((f"{number}{suffix}", name) for number, name, _ in ROWS)])
    (tmp_path / "survey.csv").write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match=r"survey\.csv is not UTF-8"):
        load_folder(tmp_path)


def test_a_table_whose_labels_are_the_subfolders_of_class_folders(tmp_path):
    paths = place(tmp_path, ROWS, "all_{c}/{c}_{s}ed/{n}.jpg")
    put(tmp_path, "l.csv", csv_text([("file", "label"), *((p, Path(p).parent.name) for p, _, _ in paths)]))
    assert readings(tmp_path)["l.csv"] == [(n, f"{c}_{s}ed", "") for n, c, s in ROWS]


def test_a_column_of_splits_or_folds_is_never_the_labels(tmp_path):
    paths = place(tmp_path, ROWS, "{c}/{n}.jpg")
    put(tmp_path, "l.csv", csv_text([("file", "usage", "fold"), *((p, s, len(s)) for p, _, s in paths)]))
    assert read(tmp_path) == read(tmp_path / "l.csv") == ROWS
    paths = place(tmp_path / "flat", ROWS, "{s}/{n}.jpg")
    with pytest.raises(UserError, match="no labels"):
        load_folder(put(tmp_path, "flat/l.txt", "\n".join(f"{p} {s}" for p, _, s in paths)))


def test_training_images_in_several_folders(tmp_path):
    for number, name, split in ROWS:
        put(tmp_path, f"a/{split}{number % 2 if split == 'train' else ''}/{name}/{number}.jpg", number)
        put(tmp_path, f"b/{f'fold{number % 2}' if split == 'train' else split}/{name}/{number}.jpg", number)
        put(tmp_path, f"c/{['Oslo/north', 'Rome/east'][number % 2]}/{name}/{number}.jpg", number)
    assert read(tmp_path / "a") == readings(tmp_path / "b")["subfolders"] == ROWS
    assert readings(tmp_path / "c")["subfolders"] == unsplit(ROWS)


def test_ids_that_lost_their_zeros_beside_the_row_numbers_of_pandas(tmp_path):
    place(tmp_path, ROWS, "images/{n:05}.jpg")
    cells = [(row, number, name) for row, (number, name, _) in enumerate(ROWS[::-1])]
    put(tmp_path, "labels.csv", csv_text([("", "pic", "y"), *cells]))
    assert read(tmp_path) == unsplit(ROWS)


def test_further_words_in_a_plain_list_are_not_taken_into_the_label(tmp_path):
    paths = place(tmp_path, ROWS, "{n}.jpg")
    for split in ("train", "test"):
        put(tmp_path, f"{split}.txt", "\n".join(f"{p} {c} {split}" for p, c in of(paths, split)))
    assert read(tmp_path) == ROWS
    lines = (f"{p} {c} {['Oslo', 'Rome'][n % 2]}" for n, (p, c, _) in enumerate(paths))
    found = readings(put(tmp_path, "sites.txt", "\n".join(lines)))
    assert found["2"] == unsplit(ROWS) and found["4"][0] == (0, "ant Oslo", "")


def test_splits_in_the_names_of_class_folders(tmp_path):
    place(tmp_path, ROWS, "{c}_{s}/{n}.jpg")
    assert read(tmp_path) == ROWS


@pytest.mark.parametrize(
    "names",
    [
        ("bus", "car", "train"),
        ("test_tube", "train"),
        ("0", "1"),
        ("A", "a"),
        ("known", "unknown"),
        ("subject 1", "subject 2"),
        ("public", "private"),
    ],
)
def test_real_classes_may_sound_like_splits(tmp_path, names):
    place(tmp_path, examples(names), "{c}/{n}.jpg")
    assert read(tmp_path) == unsplit(examples(names))


@pytest.mark.parametrize(
    "names",
    [
        ("car_train", "car_test"),
        ("train", "test1"),
        ("train", "val", "other"),
        ("part0", "part1"),
        ("train", "test", "sample"),
        ("fold1", "fold2", "test"),
        ("images", "masks"),
        ("site_A", "site_B"),
        ("train", "unlabeled"),
        ("TrainImages", "TestImages", "maps"),
    ],
)
def test_splits_without_labels_are_refused(tmp_path, names):
    place(tmp_path, examples(names), "{c}/{n}.jpg")
    assert readings(tmp_path) == {"folders": unsplit(examples(names))}


@pytest.mark.parametrize("sites", [("site_A", "site_B"), ("Boston", "Paris"), ("10253", "10254")])
@pytest.mark.parametrize("above", ["", "{s}/"])
def test_folders_with_the_same_subfolders_can_be_read_either_way(tmp_path, sites, above):
    for number, name, split in ROWS:
        put(tmp_path, f"{above.format(s=split)}{sites[number % 2]}/{name}/{number}.jpg", number)
    rows = ROWS if above else unsplit(ROWS)
    assert readings(tmp_path) == {"subfolders": rows, "folders": [(n, sites[n % 2], s) for n, _, s in rows]}


def test_folds_with_splits_of_their_own_are_offered_one_by_one(tmp_path):
    for fold in ("fold1", "fold2"):
        place(tmp_path / fold, ROWS, "{s}/{c}/{n}.jpg")
    assert readings(tmp_path) == {"fold1": ROWS, "fold2": ROWS}


def test_two_columns_that_could_be_the_labels(tmp_path):
    cells = [(p, c, "xy"[i % 2]) for i, (p, c, _) in enumerate(place(tmp_path, ROWS, "{n}.jpg"))]
    put(tmp_path, "labels.csv", csv_text([("id", "breed", "owner's name"), *cells]))
    by_owner = [(n, "xy"[n % 2], "") for n, _, _ in ROWS]
    assert readings(tmp_path) == {"breed": unsplit(ROWS), "owner's name": by_owner}


def test_two_columns_of_files_and_two_folders_of_images(tmp_path):
    later = [(n + 100, c, s) for n, c, s in ROWS]
    cells = zip(place(tmp_path / "a", ROWS, "{n}.jpg"), place(tmp_path / "a", later, "{n}.jpg"), strict=True)
    put(tmp_path, "a/l.csv", csv_text([("left", "right", "label"), *((a[0], *b[:2]) for a, b in cells)]))
    assert readings(tmp_path / "a") == {"left": unsplit(ROWS), "right": unsplit(later)}
    for number, _, _ in ROWS:
        put(tmp_path, f"b/small/{number}.jpg", number)
        put(tmp_path, f"b/large/{number}.jpg", number + 100)
    table = put(tmp_path, "b/l.csv", csv_text([("id", "label"), *(row[:2] for row in ROWS)]))
    assert readings(table) == {"small": unsplit(ROWS), "large": unsplit(later)}


def test_a_table_that_contradicts_the_folders_or_another_table(tmp_path):
    paths = [path for path, _, _ in place(tmp_path, ROWS, "{c}/{n}.jpg")]
    other = [(n, "xy"[n % 2], "") for n, _, _ in ROWS]
    put(tmp_path, "a.csv", csv_text([("path", "label"), *((paths[n], c) for n, c, _ in other)]))
    assert readings(tmp_path) == {"a.csv": other, "folders": unsplit(ROWS)}
    put(tmp_path, "b.csv", csv_text([("path", "label"), *((paths[n], c) for n, c, _ in ROWS)]))
    assert readings(tmp_path) == {"a.csv": other, "b.csv": unsplit(ROWS), "folders": unsplit(ROWS)}


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("l.csv", 'path,label,note\n0.jpg,a,ok\n1.jpg,a,"blurry\n2.jpg,b,ok\n3.jpg,b,ok', 3),
        ("l.csv", 'path,label,note\n0.jpg,a,ok\n1.jpg,a,"blurry\n2.jpg,b,ok\n3.jpg,b,6"\n', 3),
        ("l.csv", "file,a,b\n0.jpg,1,0\n1.jpg,1,1\n2.jpg,0,1\n3.jpg,0,1", 3),
        ("l.csv", "file,a,b\n0.jpg,1,0\n1.jpg,0,0\n2.jpg,0,1\n3.jpg,0,1", 3),
        ("l.csv", "path,label\n0.jpg,a\n1.jpg,a\n2.jpg,b\n3.jpg,a b", 5),
        ("l.csv", "id,label\n0,a\n1,a\n2,b\n3,b\n4,b", 6),
        ("l.csv", "file,a,b\n" + "0.jpg,1,0\n1.jpg,0,1\n" * 5 + "2.jpg,#REF!,0", 12),
        ("l.csv", "path,label\n0.jpg,a\0\n1.jpg,a\n2.jpg,b\n3.jpg,b", 2),
        ("l.txt", "0.jpg 1\n1.jpg 1 5\n2.jpg 2\n3.jpg 2", 2),
        ("l.txt", "0.jpg a\n1.jpg\n2.jpg b\n3.jpg b", 2),
        ("l.jsonl", '{"file_name": "0.jpg", "label": ["a"]}\n{"file_name": "1.jpg", "label": ["a", "b"]}', 2),
        ("l.jsonl", '{"file_name": "0.jpg", "label": "a"}\n\n{"file_name": "1.jpg", "label": b}', 3),
    ],
)
def test_a_row_that_cannot_be_read_as_meant_is_named(tmp_path, name, text, line):
    place(tmp_path, ROWS[:4], "{n}.jpg")
    with pytest.raises(UserError, match=rf"{name}, line {line}\b"):
        load_folder(put(tmp_path, name, text))


def test_classes_that_differ_only_in_case_and_photos_in_icloud_are_refused(tmp_path):
    place(tmp_path / "a", examples(["Cat", "cat", "dog"]), "{c}/{n}.jpg")
    with pytest.raises(UserError, match="letter case or spaces: 'Cat', 'cat'"):
        load_folder(tmp_path / "a")
    place(tmp_path / "b", ROWS, "{c}/{n}.jpg")
    put(tmp_path, "b/bee/.IMG_3.HEIC.icloud", "")
    with pytest.raises(UserError, match=r"only in iCloud: \.IMG_3"):
        load_folder(tmp_path / "b")
