"""Rewrites the manual's GPU tables and plot from bench/results/: `python bench/manual.py`.

A table stands between `<!-- measured: NAME -->` and `<!-- end -->`, where NAME is a function of `Tables`.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import evidence
from estimate import estimate
from evidence import RESULTS, ROOT
from gpu_study import QUEUE

MISSING = "not measured"
BLOCK = re.compile(r"(<!-- measured: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A label, then the benchmarks of the plain and the fast runtime.
HEADLINE = [
    ("DER, CIFAR-100", "step[cifar100-der-tenth-none-plain]", "one_gpu[cifar100-der-10-plugin=none]"),
    (
        "TagFex, CIFAR-100",
        "step[cifar100-tagfex-tenth-none-plain]",
        "one_gpu[cifar100-tagfex-10-plugin=none]",
    ),
    (
        "TagFex, ImageNet-1000 (`fast` with CPNS)",
        "step[imagenet1k-tagfex-tenth-none-plain]",
        "one_gpu[imagenet1k-tagfex-10-plugin=cpns]",
    ),
]
STEPS = {
    "DER, CIFAR-100, task 2": "one_gpu[cifar100-der-2-plugin=none]",
    "DER, CIFAR-100, task 10": "one_gpu[cifar100-der-10-plugin=none]",
    "… with CPNS": "one_gpu[cifar100-der-10-plugin=cpns]",
    "… with `steps_ahead=0`": "one_gpu[cifar100-der-10-runtime.steps_ahead=0]",
    "… with the bank, on one fixed batch": "der_at_the_tenth_task_with_the_bank",
    "TagFex, CIFAR-100, task 2": "one_gpu[cifar100-tagfex-2-plugin=none]",
    "TagFex, CIFAR-100, task 10": "one_gpu[cifar100-tagfex-10-plugin=none]",
    "… with CPNS ": "one_gpu[cifar100-tagfex-10-plugin=cpns]",
    "… with `steps_ahead=0` ": "one_gpu[cifar100-tagfex-10-runtime.steps_ahead=0]",
    "TagFex + CPNS, ImageNet-1000, task 2": "one_gpu[imagenet1k-tagfex-2-plugin=cpns]",
    "TagFex + CPNS, ImageNet-1000, task 10": "one_gpu[imagenet1k-tagfex-10-plugin=cpns]",
    "… with `steps_ahead=0`  ": "one_gpu[imagenet1k-tagfex-10-runtime.steps_ahead=0]",
}
SHARES = {
    "Task 1": "share[1-0]",
    "Task 2, stage `joint`": "share[2-2]",
    "Task 10, stage `joint`": "share[10-2]",
    **{
        f"… with `{off}`": f"share_with[{off}]"
        for off in ("steps_ahead=0", "overlap_trained=false", "cuda_graph=false")
    },
}
PARTS = {
    "Nine frozen extractors on 128 CIFAR views, `plain`": "frozen_stack[plain-9]",
    "… `fast`": "frozen_stack[fast-9]",
    "… as one network of grouped convolutions": "grouped_stack[9]",
    "… pruned, as TagFex-P's are": "pruned_stack[9]",
    "Ten frozen extractors on 256 ImageNet views, with 7 × 7 stems": "stems_at_imagenet_shape[0]",
    "… with each stem on blocks of pixels": "stems_at_imagenet_shape[1]",
    "… with four such stems in one convolution": "stems_at_imagenet_shape[4]",
    "… with all ten in one": "stems_at_imagenet_shape[10]",
    "A trained extractor on those views, forward and backward": "trained_extractor_at_imagenet_shape[whole]",
    "… with its stem on blocks of pixels": "trained_extractor_at_imagenet_shape[blocked]",
    "Augmenting 32 ImageNet views": "augment_at_imagenets_size[32]",
    "Augmenting 256": "augment_at_imagenets_size[256]",
}
KERNEL_SIZES = [(100, 32), (100, 256), (1000, 32), (1000, 256)]  # classes and rows
JOBS = {
    "gpu-tests": "Every method, resuming, bf16 and fp16, compiling, CUDA graphs and the frozen extractors",
    "kernel-tests": "The Triton kernels against their references",
    "loader-tests": "The three loaders, with DALI's GPU decoder on real JPEGs, and working ahead",
    "two-ranks": "Two NCCL ranks on one GPU: captured and eager, stopped and resumed, and SyncBatchNorm",
    "command": "The ImageNet command on those two ranks, shortened, through all ten tasks",
}
# Avg and Last. DER's are the unpruned model's in DyTox's erratum, and the others are from the CPNS paper.
PUBLISHED = {
    "cifar100_der": "75.36 / 65.22",
    "cifar100_der_cpns": "76.93 / 66.21",
    "cifar100_tagfex": "78.45 / 68.23",
    "cifar100_tagfex_cpns": "79.16 / 69.54",
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rows = list(rows)
    if text_columns < 2 and all(MISSING in row for row in rows):
        return f"*On a GPU, this is {MISSING} yet.*"
    rule = "|---" * text_columns + "|--:" * (len(header) - text_columns) + "|"
    first, *body = ("| " + " | ".join(cell.strip() for cell in row) + " |" for row in (header, *rows))
    return "\n".join([first, rule, *body])


def _kernel_names(rows: int, classes: int) -> list[str]:
    return [f"cpns_loss[{rows}-{classes}-{way}-replayed]" for way in ("eager", "compiled", "triton")]


def _outside_steps(run: dict[str, Any]) -> str:
    return f"{100 * (1 - run['time']['steps'] / run['seconds']):.0f} %"


class Tables:
    def __init__(self, folder: Path) -> None:
        self._jobs = evidence.read(folder / "gpu-check.json", "jobs")
        self._benchmarks = evidence.read(folder / "gpu-check.json", "benchmarks")
        self._runs = evidence.read(folder / "gpu-study.json", "runs")

    def fill(self, page: str) -> str:
        return BLOCK.sub(lambda block: f"{block[1]}{getattr(self, block[2])()}\n{block[3]}", page)

    def seconds(self, name: str) -> float | None:
        return self._benchmarks.get(f"test_{name}", {}).get("seconds")

    def _ms(self, name: str, digits: int = 2) -> str:
        return f"{1e3 * seconds:.{digits}f}" if (seconds := self.seconds(name)) else MISSING

    def _ratio(self, slow: str, fast: str) -> str:
        slower, faster = self.seconds(slow), self.seconds(fast)
        return f"{slower / faster:.1f}" if slower and faster else ""

    def _detailed(self, title: str, names: dict[str, str]) -> str:
        def row(label: str, name: str) -> list[str]:
            found = self._benchmarks.get(f"test_{name}", {})
            percent = [
                f"{100 * found[key]:.0f} %" if key in found else "" for key in ("spread", "share_of_peak")
            ]
            return [label, self._ms(name), *percent, f"{found['peak_mb']:,.0f}" if found else ""]

        return table([title, "ms", "Spread", "Share of peak", "MB"], (row(*item) for item in names.items()))

    def hardware(self) -> str:
        used = {
            f"one {job['hardware']} with torch {job['versions']['torch']}, at commit `{job['commit']}`"
            for job in self._jobs.values()
        }
        if not used:
            return "**Today's code has not yet run on a GPU,** so there is no record."
        return f"The figures are from {', and '.join(sorted(used))}."

    def targets(self) -> str:
        ratios = [self._ratio(*_kernel_names(rows, classes)[1:]) for classes, rows in KERNEL_SIZES]
        parts, run = self._estimated_parts(), self._runs.get("cifar100_der")
        hours = f"{sum(seconds for *_, seconds in parts) / 3600:.1f}" if parts else MISSING
        rows = [
            [
                "One rank's share of a step: 16 images, on DDP and NCCL, from DALI",
                "11 ms",
                self._ms("share[10-2]"),
            ],
            ["The whole command on 8 GPUs, estimated from such shares", "9 hours", hours],
            ["A step of 128 images on one GPU", "60 ms", self._ms(HEADLINE[2][2])],
            [
                "The CPNS kernel against `torch.compile`, at four sizes",
                "1.5 times",
                ", ".join(ratios) if all(ratios) else MISSING,
            ],
            [
                "Time outside the steps, in all of `cifar100_der`",
                "15 %",
                _outside_steps(run) if run else MISSING,
            ],
        ]
        return table(["TagFex + CPNS at task 10 of ImageNet-1000, unless stated", "Target", "Found"], rows, 2)

    def headline(self) -> str:
        rows = [
            [label, self._ms(plain, 1), self._ms(fast, 1), self._ratio(plain, fast)]
            for label, plain, fast in HEADLINE
        ]
        return table(["A step at task 10, batch 128", "`plain`, ms", "`fast`, ms", "Ratio"], rows)

    def steps(self) -> str:
        return self._detailed("`fast`, 128 images", STEPS)

    def shares(self) -> str:
        return self._detailed("One rank's share: 16 images", SHARES)

    def parts(self) -> str:
        return table(["Part", "ms"], ([label, self._ms(name)] for label, name in PARTS.items()))

    def kernel(self) -> str:
        def row(rows: int, classes: int) -> list[str]:
            names = _kernel_names(rows, classes)
            return [
                f"{classes:,}",
                str(rows),
                *(self._ms(name, 3) for name in names),
                self._ratio(*names[1:]),
            ]

        header = ["Classes", "Rows", "Eager", "`torch.compile`", "Triton", "Against `torch.compile`"]
        return table(header, (row(rows, classes) for classes, rows in KERNEL_SIZES), 0)

    def _estimated_parts(self) -> list[tuple[str, int | None, float]]:
        stages = [f"share[{task}-{stage}]" for task in (2, 10) for stage in range(3)]
        measured = all(map(self.seconds, ["share[1-0]", "share_of_the_work_between_stages", *stages]))
        return estimate(self._benchmarks) if measured else []

    def estimate(self) -> str:
        if not (parts := self._estimated_parts()):
            return f"*Its parts are {MISSING} yet, so there is no estimate.*"
        parts.append(("**Estimate**", sum(steps or 0 for _, steps, _ in parts), sum(s for *_, s in parts)))
        rows = (
            [name, f"{steps:,}" if steps else "", f"{seconds / 3600:.2f}"] for name, steps, seconds in parts
        )
        return table(["Part", "Steps", "Hours"], rows)

    def jobs(self) -> str:
        def state(job: dict[str, Any] | None) -> str:
            if not job:
                return "**Not yet run on a GPU**"
            outcome = "Passed" if job["passed"] else "**Did not pass**"
            return f"{outcome} on an {job['hardware']} at `{job['commit']}`"

        rows = [[what, state(self._jobs.get(name))] for name, what in JOBS.items()]
        with_apex = self._jobs.get("gpu-tests")
        rows.append(["apex", state(with_apex if with_apex and "apex" in with_apex["equipment"] else None)])
        return table(["Tests", "State"], rows, 2)

    def study(self) -> str:
        def row(arguments: str) -> list[str]:
            published = PUBLISHED.get(arguments.split()[0], "")
            if not (run := self._runs.get(arguments)):
                return [f"`{arguments}`", "", "never run", "", published, ""]
            scores = [f"{rule['avg']:.2f} / {rule['last']:.2f}" for rule in (run, run["nme"])]
            where = f"{run['hardware']}, `{run['commit']}`"
            return [f"`{arguments}`", where, *scores, published, f"{run['seconds'] / 60:.1f}"]

        shown = [arguments for arguments in QUEUE if arguments in self._runs or "seed=" not in arguments]
        return table(
            ["`cpns train +exp=`", "Run on", "Avg / Last", "By NME", "Published", "Minutes"],
            map(row, shown),
            2,
        )

    def whole_runs(self) -> str:
        if not self._runs:
            return f"*On a GPU, the time of a whole run is {MISSING} yet.*"
        parts = [part for part in next(iter(self._runs.values()))["time"] if part != "bank"]
        rows = [
            [
                f"`{arguments}`",
                *(f"{run['time'][part]:.1f}" for part in parts),
                f"{run['seconds']:.1f}",
                _outside_steps(run),
            ]
            for arguments, run in self._runs.items()
        ]
        return table(["Seconds", *(f"`{part}`" for part in parts), "In all", "Outside the steps"], rows)


def plot(tables: Tables, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    labels, *runtimes = zip(*HEADLINE, strict=True)
    for offset, runtime, names in zip((-0.2, 0.2), ("plain", "fast"), runtimes, strict=True):
        ms = [1e3 * (tables.seconds(name) or float("nan")) for name in names]
        bars = axes.barh([place + offset for place in range(len(ms))], ms, 0.4, label=f"runtime={runtime}")
        axes.bar_label(bars, fmt="{:,.1f}", padding=3)
    axes.set_yticks(range(len(labels)), [label.partition(" (")[0] for label in labels])
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set(xlabel="ms a step at task 10 (ResNet-18, batch 128)")
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    tables = Tables(RESULTS)
    for page in PAGES:
        page.write_text(tables.fill(page.read_text()))
    if all(tables.seconds(name) for _, *names in HEADLINE for name in names):
        plot(tables, ROOT / "docs/steps.png")
