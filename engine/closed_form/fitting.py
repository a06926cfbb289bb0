"""Solves a head from a store of features, and scores it on images that it has not learnt."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.engine.closed_form.leave_out import judges, representatives
from cpns.engine.closed_form.near_copies import find_groups
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.evaluation.metrics import Scores, score
from cpns.engine.methods.base import Method
from cpns.engine.storage.checkpoint import Evidence
from cpns.pipelines.scenario import Task

ENOUGH_TO_JUDGE = 10  # with fewer photos, a class's accuracy is known to no better than ± 25 points
_Z = 1.959964  # for an interval of 95 %


def needs_cross_validation(tested: NDArray[np.int64], has_test_split: bool) -> bool:
    """Return whether to cross-validate a run whose classes have so many test images.

    A user's test split may leave out a class. Photos that came without a split may not go unscored.
    """
    return not (tested.any() if has_test_split else tested.all())


def near_copy_groups(store: FeatureStore) -> torch.Tensor:
    state = store.state()
    return find_groups(state["hashes"], state["values"], state["labels"], state["digests"])


@torch.no_grad()
def fit_head(method: Method, store: FeatureStore, device: torch.device | str = "cpu") -> dict[str, float]:
    """Solve and calibrate the head of a store whose groups are known. Return what it chose, such as λ."""
    state, groups = store.state(), store.groups()
    if state["cross_validated"] and not method.can_cross_validate():
        raise UserError(
            f"The model cannot be scored, because it has no test image, and {type(method).__name__} trains "
            "its backbone on the others."
        )
    learnt, tested = store.rows(held_out=False), store.rows(held_out=True)
    # Near copies count once, and those of a learnt photo would make the model too sure.
    tested = tested[representatives(state["labels"][tested], groups[tested])]
    tested = tested[~torch.isin(groups[tested], groups[learnt])]
    if not state["cross_validated"] and len(tested):
        held_out = store.labelled(tested, device)
    elif judges(state["labels"][learnt], groups[learnt]).any():
        held_out = None
    else:
        raise UserError(
            "The model cannot be scored, because each class has one photo or only near copies of it, such as "
            "the frames of one burst. Add a photo that was taken apart from the others."
        )
    chosen, logits = method.fit(store.labelled(learnt, device), held_out)
    left_out = None
    if logits is not None:
        left_out = torch.zeros(len(groups), logits.shape[1]).index_copy_(0, learnt, logits.cpu())
    store.update(left_out=left_out)
    return chosen


def score_head(
    method: Method, store: FeatureStore, tasks: Sequence[Task], device: torch.device | str = "cpu"
) -> Scores:
    scores = score(*store.held_out_logits(method, device), tasks)
    # A task whose classes have one group each counts no image. Left out, all of them would be missed.
    scores["by_task"] = np.nan_to_num(scores["by_task"]).tolist()
    scores["confusion"] = np.nan_to_num(scores["confusion"]).tolist()
    return scores


def weigh_evidence(store: FeatureStore, percent: float) -> Evidence:
    """Say how far the score `percent` can be believed. Its interval counts groups, not their copies."""
    state, groups, scored = store.state(), store.groups(), store.scored_rows()
    labels, learnt = state["labels"], ~state["held_out"]
    separate = labels[scored][representatives(labels[scored], groups[scored])]
    counts = torch.bincount(separate, minlength=int(labels.max()) + 1)
    is_cross_validated = state["cross_validated"]
    return Evidence(
        cross_validated=is_cross_validated,
        interval=wilson_interval(percent, len(separate)),
        images=int(learnt.sum()) if is_cross_validated else len(scored),
        groups=len(separate),
        too_few=(counts < ENOUGH_TO_JUDGE).nonzero()[:, 0].tolist(),
        copies_of_learnt=0 if is_cross_validated else int(torch.isin(groups[scored], groups[learnt]).sum()),
        without_hash=int((learnt & ~state["hashes"].any(1).bool()).sum()) if is_cross_validated else 0,
        unused=int(state["held_out"].sum()) if is_cross_validated else 0,
    )


def wilson_interval(percent: float, count: int) -> list[float]:
    """Return the 95 % interval, in percent, of an accuracy on `count` independent images."""
    share, pull = percent / 100, _Z**2 / count
    centre, reach = share + pull / 2, (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return [max(0.0, 100 * (centre - reach) / (1 + pull)), min(100.0, 100 * (centre + reach) / (1 + pull))]
