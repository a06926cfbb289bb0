"""Tells whether runs had the same images and the same code, and groups those that had."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from cpns.configs.provenance import differences
from cpns.engine.analysis.report.runs import Run

Item = TypeVar("Item")


def same_images(first: Run, second: Run) -> bool:
    """Compare two runs of the same classes by their records, or by what an earlier release left instead."""
    if first.provenance["images_digest"] and second.provenance["images_digest"]:
        return "images" not in differences(first.provenance, second.provenance)
    if first.fingerprint and second.fingerprint:
        return first.fingerprint == second.fingerprint
    return not first.is_user_data or first.data_root == second.data_root


def other_images(first: Run, second: Run) -> bool:
    """Return whether two runs are known to have had other images of the same classes.

    A record covers the classes of all planned tasks, and an unfinished run's results do not name those.
    """
    comparable = first.results["finished"] and second.results["finished"]
    same_classes = sorted(first.results["classes"]) == sorted(second.results["classes"])
    return comparable and same_classes and not same_images(first, second)


def other_code(first: Run, second: Run) -> bool:
    return "code" in differences(first.provenance, second.provenance)


def partition(items: Iterable[Item], agree: Callable[[Item, Item], bool]) -> list[list[Item]]:
    """Put each item into the first group with all of whose members it agrees.

    No key could do this, since a run without a record can agree with two runs that differ.
    """
    groups: list[list[Item]] = []
    for item in items:
        fitting = next((group for group in groups if all(agree(item, other) for other in group)), None)
        if fitting is None:
            groups.append([item])
        else:
            fitting.append(item)
    return groups
