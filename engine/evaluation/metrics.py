"""Accuracy by the head and by the nearest mean of exemplars, and the figures that sum up a run."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from cpns.engine.models.numerics import l2_normalize
from cpns.pipelines.scenario import Task


class Scores(TypedDict):
    """One rule after one task, in percent."""

    top1: float
    top5: float
    by_task: list[float]
    # [i][j]: task i's images that were given a class of task j. Only the newest task keeps it.
    confusion: NotRequired[list[list[float]]]


def nearest_mean_logits(features: Tensor, prototypes: Tensor) -> Tensor:
    """Return −‖u − p‖² without ‖u‖². The ‖p‖² stays, since a prototype may be zero."""
    return 2 * l2_normalize(features) @ prototypes.T - prototypes.square().sum(1)


def score(logits: Tensor, labels: Tensor, tasks: Sequence[Task]) -> Scores:
    top1, top5 = (top_percent(logits, labels, k) for k in (1, 5))
    predicted, labels = logits.argmax(1).cpu(), labels.cpu()
    hits, ends = predicted == labels, torch.tensor([task.num_seen for task in tasks])
    true_task, predicted_task = (torch.bucketize(each, ends, right=True) for each in (labels, predicted))
    counts = torch.bincount(true_task * len(tasks) + predicted_task, minlength=len(tasks) ** 2)
    counts = counts.view(len(tasks), -1).double()
    return Scores(
        top1=top1,
        top5=top5,
        by_task=(100 * torch.bincount(true_task[hits], minlength=len(tasks)) / counts.sum(1)).tolist(),
        confusion=(100 * counts / counts.sum(1, keepdim=True)).tolist(),
    )


def summarise(history: Sequence[Scores]) -> dict[str, Any]:
    """Sum up one rule's scores after each finished task."""
    accuracy, matrix = [scores["top1"] for scores in history], [scores["by_task"] for scores in history]
    # The best includes the final accuracy, so a task that only improved counts as 0.
    drops = [max(row[task] for row in matrix[task:]) - matrix[-1][task] for task in range(len(matrix) - 1)]
    return {
        "accuracy": accuracy,
        "last": accuracy[-1],
        "avg": sum(accuracy) / len(accuracy),
        "top5": [scores["top5"] for scores in history],
        "matrix": matrix,
        "forgetting": sum(drops) / len(drops) if drops else 0.0,
        "base_forgetting": matrix[0][0] - matrix[-1][0],
        "confusion": history[-1]["confusion"],
    }


def top_percent(logits: Tensor, labels: Tensor, k: int) -> float:
    """Return the top-k accuracy, which is 100 with k classes or fewer. Top-1 takes the first of equals."""
    best = logits.argmax(1, keepdim=True) if k == 1 else logits.topk(min(k, logits.shape[1])).indices
    return 100 * int(torch.count_nonzero(best == labels[:, None])) / len(labels)
