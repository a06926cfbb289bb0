"""Compares the accuracy on each class before and after `cpns add`, `cpns edit` or `cpns sync`."""

from collections.abc import Sequence
from typing import Any

import torch
from scipy.special import bdtr
from torch import Tensor

from cpns.engine.closed_form.head import SolvedHead
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.storage.checkpoint import Checkpoint

_FALSE_ALARMS = 0.05  # how often chance alone may flag any class
_UNKNOWN = -2


def compare_by_class(
    before: Checkpoint, after: Checkpoint, new_labels: Sequence[int]
) -> list[dict[str, Any]]:
    """Return both models' accuracy in percent on each class of `after`, on the same images and labels.

    `new_labels` has the label in `after` of each class of `before`, or −1. An accuracy is None without the
    class or an image. `change` is "better" or "worse" if McNemar's exact test rules out chance.
    """
    store, classes = FeatureStore(after["features"]), len(after["classes"])
    rows = store.scored_rows()
    labels = store.state()["labels"][rows]
    now, then = _unbiased_answers(after, store, rows), _unbiased_answers(before, store, rows)
    is_paired = (then != _UNKNOWN) & torch.isin(labels, torch.tensor(new_labels))
    was_right = is_paired & (torch.tensor(new_labels)[then.clamp(min=0)] == labels)

    def count(marked: Tensor) -> list[int]:
        return torch.bincount(labels[marked], minlength=classes).tolist()

    counted, is_right = is_paired | ~torch.isin(labels, labels[is_paired]), now == labels
    paired, sizes, hits_then, hits_now = map(count, (is_paired, counted, was_right, counted & is_right))
    gains, losses = count(is_paired & is_right & ~was_right), count(was_right & ~is_right)
    level = _FALSE_ALARMS / max(1, sum(map(bool, paired)))
    return [
        {
            "label": name,
            "held_out": sizes[c],
            "before": 100 * hits_then[c] / paired[c] if paired[c] else None,
            "after": 100 * hits_now[c] / sizes[c] if sizes[c] else None,
            "change": _change(gains[c], losses[c], level),
        }
        for c, name in enumerate(after["classes"])
    ]


def changed_outputs(classes: Sequence[str], new_labels: Sequence[int]) -> list[dict[str, Any]]:
    """Return the old classes whose output has another index, which is None for one that is gone."""
    return [
        {"label": name, "before": old, "after": new if new >= 0 else None}
        for old, (name, new) in enumerate(zip(classes, new_labels, strict=True))
        if new != old
    ]


def _change(gains: int, losses: int, level: float) -> str | None:
    if gains == losses or 2 * bdtr(min(gains, losses), gains + losses, 0.5) > level:
        return None
    return "better" if gains > losses else "worse"


def _unbiased_answers(model: Checkpoint, store: FeatureStore, rows: Tensor) -> Tensor:
    """Return the model's labels for these rows of `store`, where it has not seen them or their near copies.

    For an image that it has learnt, that is its cross-validated answer, if it has stored one.
    """
    own, state, groups = FeatureStore(model["features"]).state(), store.state(), store.groups()
    learnt, answers = ~own["held_out"], torch.full_like(rows, _UNKNOWN)
    is_learnt = torch.isin(state["digests"], own["digests"][learnt])
    is_unseen = ~torch.isin(groups[rows], groups[is_learnt]) | (state["held_out"] & ~is_learnt)[rows]
    # The head alone, since building the backbone would take longer than the rest.
    head = SolvedHead(normalize=model["config"]["method"].get("normalize", True))
    head.load_state_dict({name: model["model"][f"head.{name}"] for name in head.state_dict()})
    answers[is_unseen] = torch.cat(
        [head(part).argmax(1) for part in state["values"][rows[is_unseen]].split(4096)]
    )
    if own["left_out"] is not None:
        digests, order = own["digests"][learnt].sort()
        at = torch.searchsorted(digests, state["digests"][rows[is_learnt[rows]]])
        answers[is_learnt[rows]] = own["left_out"].argmax(1)[learnt][order[at]]
    return answers
