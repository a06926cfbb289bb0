"""Rewrites the manual's tables and figure from the records in bench/results/: `python bench/manual.py`.

A table stands between `<!-- measured: NAME -->` and `<!-- end -->`, where NAME is a method of `Tables`.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import evidence
import recorder
from cpns.configs.schema import effective_settings
from cpns.engine.analysis.output import figure_style, write_figure
from cpns.engine.analysis.report.charts import accuracy_against_arithmetic
from cpns.engine.analysis.report.rows import make_rows
from cpns.engine.analysis.report.runs import Run
from estimate import estimate

BLOCK = re.compile(r"(<!-- measured: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
PAGES = sorted(evidence.ROOT.glob("docs/*.md"))
MISSING = "not measured"
SHARE, ONE_GPU = "share[10-2]", "one_gpu[imagenet1k-tagfex-10-plugin=cpns]"
KERNEL = [f"cpns_loss[{rows}-{classes}-%s-replayed]" for classes in (100, 1000) for rows in (32, 256)]
STEPS = {
    "DER, CIFAR-100, `plain`": "step[cifar100-der-tenth-none-plain]",
    "DER, CIFAR-100": "one_gpu[cifar100-der-10-plugin=none]",
    "DER + CPNS, CIFAR-100": "one_gpu[cifar100-der-10-plugin=cpns]",
    "TagFex, CIFAR-100, `plain`": "step[cifar100-tagfex-tenth-none-plain]",
    "TagFex, CIFAR-100": "one_gpu[cifar100-tagfex-10-plugin=none]",
    "TagFex, ImageNet-1000, `plain`": "step[imagenet1k-tagfex-tenth-none-plain]",
    "TagFex + CPNS, ImageNet-1000": ONE_GPU,
    "The same with `steps_ahead=0`": "one_gpu[imagenet1k-tagfex-10-runtime.steps_ahead=0]",
    "One rank's share of it, 16 images": SHARE,
    "That share with `steps_ahead=0`": "share_with[steps_ahead=0]",
    "That share with `cuda_graph=false`": "share_with[cuda_graph=false]",
}
CPNS_FORMS = {
    "cifar100_quick_fifth": "None",
    "cifar100_quick_fifth_cpns": "The paper's settings",
    "cifar100_quick_fifth_defaults": "Our defaults",
    "cifar100_quick_fifth_epsilon": "`epsilon=0.001`",
    "cifar100_quick_fifth_stages": "Its stages alone",
}
TESTS = {
    "engine-tests": "Every method, resuming, half precision, compiling, CUDA graphs and fallbacks",
    "kernel-tests": "The Triton kernels",
    "loader-tests": "The loaders, with DALI's GPU decoder",
    "two-ranks": "Two NCCL ranks on one GPU",
    "command": "The ImageNet command on those two ranks, shortened",
    "srun": "Ranks started as `srun` starts them",
    "apex": "apex",
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |\n" for row in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]]) if lines[1:] else ""


def scores(rule: dict[str, float] | None) -> str:
    return f"{rule['avg']:.2f} / {rule['last']:.2f}" if rule else ""


class Tables:
    def __init__(self, folder: Path) -> None:
        self._jobs = {path.stem: evidence.read(path) for path in sorted(folder.glob("gpu/*.json"))}
        self._runs = {path.stem: evidence.read(path) for path in sorted(folder.glob("*-seed*.json"))}
        self._cases = {
            name.rpartition("::test_")[2]: case
            for job in self._jobs.values()
            for name, case in recorder.cases(job).items()
            if case["outcome"] == "passed" and "seconds" in case
        }

    def fill(self, page: str) -> str:
        return BLOCK.sub(lambda block: block[1] + getattr(self, block[2])() + block[3], page)

    def _ms(self, name: str) -> float:
        return 1e3 * self._cases[name]["seconds"]

    def targets(self) -> str:
        def speed_ups() -> str:
            return ", ".join(
                f"{self._ms(name % 'compiled') / self._ms(name % 'triton'):.2f}" for name in KERNEL
            )

        def hours() -> str:
            return f"{sum(seconds for *_, seconds in estimate(self._cases)) / 3600:.1f} hours"

        rows = []
        for *cells, found in (
            ("One rank's share of a step: 16 images", "11 ms", lambda: f"{self._ms(SHARE):.1f} ms"),
            ("The whole command on 8 GPUs, estimated", "9 hours", hours),
            ("A step of 128 images on one GPU", "60 ms", lambda: f"{self._ms(ONE_GPU):.1f} ms"),
            ("The loss kernel's speed-up over `torch.compile`", "1.5 in all four", speed_ups),
        ):
            try:
                rows.append([*cells, found()])
            except KeyError:
                rows.append([*cells, MISSING])
        return table(["TagFex + CPNS at task 10 of ImageNet-1000", "Target", "Found"], rows)

    def steps(self) -> str:
        def row(label: str, name: str) -> list[str]:
            case = self._cases[name]
            share = f"{100 * case['share_of_peak']:.0f} %" if "share_of_peak" in case else ""
            return [label, f"{self._ms(name):.1f}", share, f"{case['peak_mb']:,.0f}"]

        rows = (row(label, name) for label, name in STEPS.items() if name in self._cases)
        return table(["A step at task 10, batch 128", "ms", "Share of peak", "MB"], rows)

    def tests(self) -> str:
        def state(name: str) -> str:
            if not (job := self._jobs.get(name)):
                return "Not yet run on a GPU"
            return "{} on an {hardware} at `{commit}`".format(recorder.summary(job), **job["origin"])

        return table(["Tests", "State"], ([what, state(name)] for name, what in TESTS.items()))

    def runs(self) -> str:
        def arguments(command: str) -> str:
            return re.sub(r" (run|runtime)\.\S+", "", command.partition("+exp=")[2])

        def arithmetic(runtime: dict[str, Any]) -> str:
            return "int16" if runtime.get("int16") else runtime["precision"]

        rows = (
            [
                f"`{arguments(run['command'])}`",
                scores(run),
                scores(run.get("nme")),
                f"{run['pflop']:.2f}",
                f"{run['origin']['hardware']}, {arithmetic(run['runtime'])}",
                str(run["runtime"]["ranks"]),
            ]
            for run in self._runs.values()
            if run["evaluated_on"] == "test"
        )
        return table(["`cpns train +exp=`", "Avg / Last", "By NME", "PFLOP", "On", "Ranks"], rows)

    def cpns(self) -> str:
        rows = []
        for name, label in CPNS_FORMS.items():
            runs = [self._runs.get(f"{name}-seed{seed}") for seed in (1, 2)]
            if runs[0]:
                cells = [scores(run[rule]) if run else MISSING for rule in ("head", "nme") for run in runs]
                rows.append([label, *cells, f"{runs[0]['pflop']:.3f}"])
        return table(["CPNS", "Head, seed 1", "Seed 2", "NME, seed 1", "Seed 2", "PFLOP"], rows)


def draw_arithmetic(folder: Path, out: Path) -> None:
    """Draw the test scores of plain `cifar100_quick` beside the published methods, as a report does."""
    runs = []
    for path in sorted(folder.glob("cifar100_quick*-seed*.json")):
        record = evidence.read(path) | {"name": path.stem.rpartition("-seed")[0]}
        if (record["plugin"], record["evaluated_on"]) == ("none", "test"):
            runs.append(Run(path, path.stem, effective_settings(record["recipe"]), record))
    with figure_style():
        write_figure(next(accuracy_against_arithmetic(make_rows(runs))), out)


if __name__ == "__main__":
    tables = Tables(evidence.RESULTS)
    for page in PAGES:
        page.write_text(tables.fill(page.read_text()))
    draw_arithmetic(evidence.RESULTS, evidence.ROOT / "docs/arithmetic.png")
