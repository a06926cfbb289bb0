"""Compares the accuracy on each class before and after `cpns add` or `cpns edit`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cpns.engine.closed_form.head import SolvedHead
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.storage.checkpoint import Checkpoint


def compare_by_class(before: Checkpoint, after: Checkpoint, kept: Sequence[int]) -> list[dict[str, Any]]:
    """Return both models' accuracy in percent on each class of `after`, on the same held-out images.

    `before` knows the first of them, by the labels `kept`. An accuracy is None without the class or an image.
    """
    features, labels = FeatureStore(after["features"]).split(held_out=True)
    classes = len(after["classes"])
    counts = torch.bincount(labels, minlength=classes).tolist()

    def percent(model: Checkpoint, known: Sequence[int]) -> list[float | None]:
        wanted = torch.tensor([*known, *[-1] * (classes - len(known))])[labels]
        hits = torch.bincount(labels[_predicted(model, features) == wanted], minlength=classes).tolist()
        return [100 * hits[c] / counts[c] if counts[c] and c < len(known) else None for c in range(classes)]

    columns = (counts, percent(before, kept), percent(after, range(classes)))
    return [
        {"label": name, "held_out": count, "before": then, "after": now}
        for name, count, then, now in zip(after["classes"], *columns, strict=True)
    ]


def _predicted(checkpoint: Checkpoint, features: Tensor) -> Tensor:
    """Predict labels with the head alone, since building the backbone would take longer than the rest."""
    head = SolvedHead(normalize=checkpoint["config"]["method"].get("normalize", True))
    head.load_state_dict({name: checkpoint["model"][f"head.{name}"] for name in head.state_dict()})
    return torch.cat([head(part).argmax(1) for part in features.split(4096)])
