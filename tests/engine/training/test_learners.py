"""The two learners compose: a method may take gradient steps in its first task, and solve afterwards."""

import pytest
import torch
from PIL import Image

from cpns.configs.errors import UserError
from cpns.configs.targets import trusting_code
from cpns.engine import api, load
from cpns.engine.methods.base import Group, Losses, Stage
from cpns.engine.methods.closed_form import RidgeRegression
from cpns.engine.storage.run_folder import RunFolder
from frozen import HERE, train_on, write_photos
from support import assert_same_run, checkpoint_of, same_weights


class Adapting(RidgeRegression):
    """Tunes the backbone on the first task through a linear head, as APER and RanPAC do."""

    adapted_tasks = 1

    def __init__(self, recipe, **settings):
        super().__init__(recipe, **settings)
        self.recipe = recipe

    def grow(self, task):
        if task.index < self.adapted_tasks:
            self.linear = self.recipe.new_linear(self.extractor.width, task.num_seen)

    def stages(self, task):
        def loss(batch):
            return Losses(
                {"classification": batch.classification(self.linear(batch.features(self.extractor)))}
            )

        group = Group([self.extractor, self.linear], self.recipe.first)
        return [Stage("adapt", 2, [group], loss)] if task.index < self.adapted_tasks else []


class AlwaysAdapting(Adapting):
    adapted_tasks = 2


SETTINGS = ("scenario.increment=2", "train.batch_size=8", "train.max_steps=3", "run.save_every=0")
ADAPTING = (*SETTINGS, "method=custom", f"method._target_={__name__}.Adapting")


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """The data, the run, and every checkpoint that it wrote."""
    root, checkpoints, write = tmp_path_factory.mktemp("adapted"), [], RunFolder.write_checkpoint
    data = write_photos(root / "data", "ant bee cat dog", range(8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunFolder, "write_checkpoint", lambda *a: (checkpoints.append(a[1]), write(*a)))
        train_on(data, root / "run", *ADAPTING)
    return data, root / "run", checkpoints


@trusting_code()
def test_the_head_is_solved_from_the_features_of_the_trained_backbone(adapted, tmp_path):
    data, run, _ = adapted
    stored, model = checkpoint_of(run), load(run)
    assert [task["steps"] for task in stored["history"]] == [3, 0]
    assert stored["memory"] is None and model.head.weight.shape[0] == 4
    train_on(data, tmp_path, *SETTINGS, "method=ridge")
    assert not same_weights(model.extractors.state_dict(), load(tmp_path).extractors.state_dict())
    with torch.no_grad():
        views = [model.preprocess(Image.open(path)) for path in data.rglob("*.png")]
        distances = torch.cdist(
            model.features(torch.stack(views)).double(), stored["features"]["values"].double()
        )
    assert distances.shape == (32, 32) and distances.amin(1).max() < 1e-4


def test_it_resumes_among_its_steps_and_while_it_reads_features(adapted, tmp_path):
    data, run, checkpoints = adapted
    stepping = next(each for each in checkpoints if each["progress"]["step"] == 2)
    reading = next(each for each in checkpoints if "stage" not in each["progress"])
    assert len(reading["features"]["labels"]) and not reading["history"]
    for name, checkpoint in (("stepping", stepping), ("reading", reading)):
        with (folder := RunFolder(tmp_path / name)).claim():
            folder.write_checkpoint(checkpoint)
        train_on(data, folder.path, *ADAPTING)
        assert_same_run(folder.path, run)


@trusting_code()
def test_classes_are_added_to_it_without_a_step(adapted, tmp_path):
    _, run, _ = adapted
    api.add(run, write_photos(tmp_path / "data", "elk", range(8)), tmp_path / "more", *HERE)
    assert load(tmp_path / "more").classes[-1] == "elk"
    assert same_weights(load(tmp_path / "more").extractors.state_dict(), load(run).extractors.state_dict())


def test_training_the_backbone_after_features_are_stored_is_refused(adapted, tmp_path):
    with pytest.raises(UserError, match="trains its backbone in task 2"):
        train_on(
            adapted[0], tmp_path, *SETTINGS, "method=custom", f"method._target_={__name__}.AlwaysAdapting"
        )
