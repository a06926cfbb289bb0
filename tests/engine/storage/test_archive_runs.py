"""A run from ImageNet's archives is the run from its unpacked tree, and may move between the two."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from small_imagenet import SETTINGS, TRAIN, VAL, WNIDS, write_tree

from cpns.configs.errors import UserError
from cpns.engine import api
from cpns.engine.closed_form.listing import _digests
from cpns.engine.commands import cka, gradcam
from cpns.engine.runs.data import make_scenario
from cpns.pipelines.decode import UnreadableImages
from photos import pack_imagenet
from support import ROOT, assert_same_run, finish_together, free_port, start_torchrun, tiny_config, train


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """The same images with `val/<wnid>/`, with a flat `val/`, and in archives."""
    home = tmp_path_factory.mktemp("imagenet")
    archives = pack_imagenet(tree := write_tree(home / "tree"), home / "archives")
    (home / "flat/val").mkdir(parents=True)
    for path in tree.glob("val/*/*"):
        shutil.copy(path, home / "flat/val")
    shutil.copy(archives / "val.txt", home / "flat")
    (home / "flat/train").symlink_to(tree / "train")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        yield {name: home / name for name in ("tree", "flat", "archives")}


def learn(run, root, *settings):
    train(run, *SETTINGS, f"data.root={root}", "scenario.max_tasks=2", "run.keep_images=true", *settings)
    return run


@pytest.fixture(scope="module")
def unbroken(roots, tmp_path_factory):
    return learn(tmp_path_factory.mktemp("unbroken"), roots["tree"])


def kept_images(run):
    with zipfile.ZipFile(run / "images.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize(
    "settings",
    [
        ("data.loader=resident",),
        ("data.loader=torchvision", "augment.crop=resized", "data.workers=1"),
        ("data.loader=dali", "augment.crop=resized"),
    ],
    ids=["resident", "torchvision", "dali"],
)
def test_every_loader_trains_the_same_run_from_archives(roots, tmp_path, settings):
    if "data.loader=dali" in settings:
        pytest.importorskip("nvidia.dali")
    runs = [learn(tmp_path / name, roots[name], *settings) for name in ("tree", "archives")]
    assert_same_run(*runs)
    assert kept_images(runs[0]) == kept_images(runs[1])


@pytest.mark.parametrize(
    ("first", "then"), [("tree", "archives"), ("archives", "tree"), ("flat", "archives"), ("tree", "flat")]
)
def test_a_run_moves_between_the_layouts(roots, unbroken, tmp_path, first, then):
    learn(tmp_path, roots[first], "scenario.max_tasks=1")
    assert_same_run(learn(tmp_path, roots[then]), unbroken)
    assert kept_images(tmp_path) == kept_images(unbroken)


def test_archives_of_other_images_are_refused(roots, unbroken, tmp_path):
    tree = shutil.copytree(roots["tree"], tmp_path / "tree")
    shutil.copy(next(tree.glob(f"val/{WNIDS[0]}/*")), changed := next(tree.glob(f"val/{WNIDS[1]}/*")))
    with pytest.raises(UserError, match=f"{WNIDS[1]}: 1 changed, such as .*{VAL}/{changed.name}"):
        learn(shutil.copytree(unbroken, tmp_path / "run"), pack_imagenet(tree, tmp_path / "archives"))


def test_damaged_images_are_named_in_their_archive_and_may_be_restored_by_the_tree(roots, unbroken, tmp_path):
    tree = shutil.copytree(roots["tree"], tmp_path / "tree")
    (tree / f"train/{WNIDS[0]}/{WNIDS[0]}_3.JPEG").write_bytes(b"")
    (damaged := next(tree.glob(f"val/{WNIDS[1]}/*"))).write_bytes(b"no picture")
    run = learn(tmp_path / "run", roots["tree"], "scenario.max_tasks=1")
    with pytest.raises(UnreadableImages, match="archive again") as error:
        learn(run, archives := pack_imagenet(tree, tmp_path / "archives"))
    names = (f"{TRAIN}/{WNIDS[0]}/{WNIDS[0]}_3.JPEG", f"{VAL}/{damaged.name}")
    assert set(error.value.causes) == {str(archives / name) for name in names}
    assert_same_run(learn(run, roots["tree"]), unbroken)


def test_the_commands_that_read_images_take_archives(roots, unbroken, tmp_path, capsys):
    tree, archives = roots["tree"], roots["archives"]
    assert api.evaluate(unbroken, None, f"data.root={archives}") == api.evaluate(unbroken)
    answers = [
        [(Path(row.pop("path")).name, row) for row in api.predict(unbroken, [folder / WNIDS[0]])]
        for folder in (archives / TRAIN, tree / "train")
    ]
    assert answers[0] == answers[1] and len(answers[0]) == 11
    gradcam.main([*map(str, (unbroken, unbroken, archives / VAL)), f"--out={tmp_path}/cam.png", "--images=2"])
    assert "2 of 1012 images" in capsys.readouterr().out.replace(",", "")
    for name, run in (("tree", unbroken), ("archives", learn(tmp_path / "run", archives))):
        cka.main([str(run), "--out", str(tmp_path / name), "--device", "cpu"])
    tables = [(tmp_path / name / "cka.csv").read_text().splitlines() for name in ("tree", "archives")]
    assert tables[0][-1].split(",")[-1] == tables[1][-1].split(",")[-1]


def test_a_frozen_backbone_knows_an_archives_images_by_the_same_digests(roots):
    scenarios = [make_scenario(tiny_config(*SETTINGS, f"data.root={roots[n]}")) for n in ("tree", "archives")]
    assert _digests(scenarios[0].train) == _digests(scenarios[1].train)


@pytest.mark.slow
def test_each_node_indexes_once_however_long_that_takes(roots, tmp_path):
    """Two nodes of two ranks, with no locks, and a time-out that is shorter than the indexing."""
    cut = shutil.copytree(roots["archives"], tmp_path / "cut")
    (cut / TRAIN).write_bytes((cut / TRAIN).read_bytes()[:100_000])
    reordered = pack_imagenet(roots["tree"], tmp_path / "reordered", seed=1)
    second_node = [roots["archives"], reordered, roots["tree"], cut]
    port, script = free_port(), ROOT / "tests/listing_on_ranks.py"
    nodes = [
        start_torchrun(script, tmp_path, *own, processes=2, nodes=2, node=node, port=port)
        for node, own in enumerate([[roots["archives"]] * 4, second_node])
    ]
    finish_together(nodes)
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(4)]
    scans = [[case["scans"] for case in cases] for cases in ranks]
    assert scans == [[2, 0, 0, 0], [0, 0, 0, 0], [0, 2, 0, 2], [0, 0, 0, 0]]
    assert len({case["digest"] for cases in ranks for case in cases[:3]}) == 1
    assert all(f"{TRAIN} is cut short" in cases[3]["error"] for cases in ranks)
