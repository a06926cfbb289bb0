"""What a reader must know before comparing a report's rows."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from cpns.configs.datasets import DATASETS
from cpns.configs.provenance import changed_modules
from cpns.configs.schema import TIMM_PREFIX
from cpns.engine.analysis.report.labels import show, title
from cpns.engine.analysis.report.published import published_for
from cpns.engine.analysis.report.rows import Row, group_by, on_same_images, row_numbers, rows_by_value
from cpns.engine.analysis.report.runs import Run

Facts = dict[str, str]  # by setting; a fact in plain words has the key ""
_LONGEST_DETAIL = 280
# Settings that only one kind of backbone reads.
_READ_BY = {
    "model.stem": "resnet18",
    "model.widths": "convnet",
    "model.strides": "convnet",
    "model.pretrained": TIMM_PREFIX,
}


def cautions(rows: Sequence[Row], runs: Sequence[Run]) -> list[str]:
    finished = [row for row in rows if row.finished]
    aspects: list[tuple[str, Sequence[Row], Callable[[Run], Facts]]] = [
        ("dataset or split", rows, _benchmark),
        ("the tasks learnt", finished, _tasks),
        ("the images that they are scored on", rows, _scored_on),
        ("backbone", rows, _backbone),
        ("augmentation", rows, _augmentation),
        ("memory", rows, memory_facts),
        ("prediction rule", rows, lambda run: {"": run.results["rule"]}),
        ("hardware, so their times cannot be compared", rows, lambda run: {"": run.hardware}),
    ]
    notes = [note for aspect in aspects for note in _difference(*aspect)]
    notes += [*_other_data(finished), *_other_code(rows), *_other_seeds(rows), *_doubtful_benchmarks(rows)]
    return [*_warnings(rows), *notes, *_incomplete(rows, runs), *_reconstructions(rows)]


def credits(rows: Sequence[Row]) -> list[str]:
    cited = [(found.credit, row) for row in rows if (found := published_for(row.first))]
    return [f"The published figures of {where} are from {credit}." for credit, where in rows_by_value(cited)]


def _difference(aspect: str, rows: Sequence[Row], describe: Callable[[Run], Facts]) -> Iterator[str]:
    groups = rows_by_value((facts, row) for row in rows for run in row.runs if (facts := describe(run)))
    if len(groups) < 2:
        return
    variants, where = zip(*groups, strict=True)
    all_keys = dict.fromkeys(key for facts in variants for key in facts)
    keys = [key for key in all_keys if len({facts.get(key) for facts in variants}) > 1]
    values = [
        ", ".join(f"{key}={facts[key]}" if key else facts[key] for key in keys if key in facts) or "not set"
        for facts in variants
    ]
    detail = "; ".join(f"{value} ({numbers})" for value, numbers in zip(values, where, strict=True))
    if len(detail) > _LONGEST_DETAIL and all(keys):  # the table of settings has the values
        detail = f"{' against '.join(where)} ({', '.join(keys)})"
    yield f"The runs differ in {aspect}: {detail}."


def _section(run: Run, *prefixes: str) -> Facts:
    return {key: show(value) for key, value in run.settings.items() if key.startswith(prefixes)}


def _benchmark(run: Run) -> Facts:
    facts = _section(run, "data.dataset", "data.image_size", "scenario.")
    if classes := run.settings["scenario.classes"]:  # too long to spell out
        digest = zlib.crc32(ascii(classes).encode()) % 16**4
        facts["scenario.classes"] = f"{len(classes)} names (list {digest:04x})"
    return facts


def _tasks(run: Run) -> Facts:
    return {"tasks": str(len(run.classes_seen)), "classes": str(run.classes_seen[-1])}


def _scored_on(run: Run) -> Facts:
    held_out = run.settings["data.validation"]
    if run.is_cross_validated:
        return {"": "all images, by cross-validation"}
    if run.added_after:
        if run.results.get("time", {}).get("solving"):
            return {"": "all that it and the earlier run held out"}
        return {"": "for the old classes, the few that the earlier run kept"}
    if held_out:
        return {"": f"validation, {100 * held_out:g} % of the training set"}
    if run.is_user_data and not run.provenance["images_digest"]:
        return {}  # earlier releases called every such split "test"
    return {"": f"the {run.results.get('evaluated_on', 'test')} set"}


def _backbone(run: Run) -> Facts:
    facts = _section(run, "model.")
    return {key: facts[key] for key in facts if facts["model.backbone"].startswith(_READ_BY.get(key, ""))}


def _augmentation(run: Run) -> Facts:
    unused = () if run.settings["augment.strong"] else ("augment.autoaugment", "augment.cutout")
    return {key: value for key, value in _section(run, "augment.").items() if key not in unused}


def memory_facts(run: Run) -> Facts:
    if run.settings["method.name"] == "joint":
        return {"": "all images, for the bound"}
    if "nme" not in run.rules:  # whatever the settings say, the method keeps no exemplars
        return {"": "no exemplars"}
    return {key: value for key, value in _section(run, "memory.").items() if value != "null"}


def _warnings(rows: Sequence[Row]) -> Iterator[str]:
    for warning, where in rows_by_value((warning, row) for row in rows for warning in row.warnings):
        yield f"Warning in {where}: {warning}"


def _other_code(rows: Sequence[Row]) -> Iterator[str]:
    changed: dict[str, list[Row]] = {}
    for pair in combinations(rows, 2):
        for module in changed_modules(*(row.first.provenance["code"] for row in pair)):
            changed.setdefault(module, []).extend(pair)
    for module, differing in changed.items():
        yield f"The runs differ in the source of {module}: {row_numbers(differing)}."
    if unknown := [
        row for row in rows if row.first.has_own_code and row.first.provenance["code_digest"] is None
    ]:
        yield f"An earlier release did not record the code of your own classes in {row_numbers(unknown)}."


def _other_seeds(rows: Sequence[Row]) -> Iterator[str]:
    groups = rows_by_value((sorted(row.by_seed), row) for row in rows if row.finished)
    if len(groups) > 1:
        detail = "; ".join(f"{show(seeds)} ({where})" for seeds, where in groups)
        yield (
            f"The rows differ in their seeds: {detail}. "
            "Tables give each row's own mean, and figures of differences use only the seeds that rows share."
        )


def _doubtful_benchmarks(rows: Sequence[Row]) -> Iterator[str]:
    if partial := [row for row in rows if row.first.is_partial]:
        yield f"Only a part of the benchmark, with no published figure beside it: {row_numbers(partial)}."
    in_pretraining = [name for name, entry in DATASETS.items() if "pretrained" not in entry.weights]
    pretrained = (row for row in rows if row.first.settings["model.pretrained"])
    if known := [row for row in pretrained if row.first.settings["data.dataset"] in in_pretraining]:
        yield f"Most pretrained backbones have already learnt ImageNet's classes: {row_numbers(known)}."


def _other_data(rows: Sequence[Row]) -> Iterator[str]:
    """Note rows with equal settings and other classes or images, as two folders of a user's images give."""
    for alike in group_by(rows, lambda row: (_benchmark(row.first), _tasks(row.first))):
        groups = group_by(alike, lambda row: row.first.results["classes"])
        if len(groups) > 1:
            yield f"The runs differ in their classes: {' against '.join(map(row_numbers, groups))}."
        for parts in map(on_same_images, groups):
            if len(parts) > 1:
                yield f"The runs differ in their images: {' against '.join(map(row_numbers, parts))}."


def _incomplete(rows: Sequence[Row], runs: Sequence[Run]) -> Iterator[str]:
    if unfinished := [row for row in rows if not row.finished]:
        yield (
            f"Unfinished: {row_numbers(unfinished)}. The figures cover the tasks done so far, "
            "so they cannot be compared with a finished run's."
        )
    if waiting := [run.name for run in runs if not run.results]:
        yield f"No task has ended yet in {', '.join(waiting)}."


def _reconstructions(rows: Sequence[Row]) -> Iterator[str]:
    uses = [(part, row) for row in rows for part in row.first.results.get("reconstructed", [])]
    for part, where in rows_by_value(uses):
        yield f"{title(part)} is our reconstruction, and may differ from what its authors ran ({where})."
