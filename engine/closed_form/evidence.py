"""Puts a closed-form run's score into words: how it was obtained, and how far it can be believed."""

from typing import Any

from cpns.engine.closed_form.fitting import ENOUGH_TO_JUDGE
from cpns.pipelines.index import name_list


def describe_score(results: dict[str, Any]) -> list[str]:
    """Return the sentences on the score in `results.json`, or none for a run that trains a network."""
    if not (evidence := results["evidence"]):
        return []
    (low, high), images, groups = evidence["interval"], evidence["images"], evidence["groups"]
    accuracy = f"Accuracy {results['last']:.1f} % (95 % interval {low:.1f} to {high:.1f})"
    if evidence["cross_validated"]:
        lines = [
            f"{accuracy}, by cross-validation on {groups:,} separate photos of the {images:,} learnt.",
            "Each was scored by the model that had seen neither it nor its near copies.",
        ]
    else:
        separate = f", of which {groups:,} are separate photos" if groups < images else ""
        lines = [f"{accuracy}, on {images:,} images that are not learnt{separate}."]
    if copies := evidence["copies_of_learnt"]:
        lines.append(f"Near copies of training photos flatter this score: {copies:,} of those images.")
    if evidence["too_few"]:
        names = name_list(evidence["too_few"], 20)
        lines.append(f"Too few separate photos to judge (under {ENOUGH_TO_JUDGE} scored): {names}.")
    if old := evidence["without_hash"]:
        lines.append(
            f"The run stores no perceptual hash of {old:,} photos, so their near copies are not found, and "
            "the score may be too high. `cpns sync` on their folder adds the hashes."
        )
    if unused := evidence["unused"]:
        lines.append(
            f"{unused:,} earlier test images are neither learnt nor scored, since some classes have none. "
            "`cpns sync` on a folder without a test split learns them."
        )
    return lines
