"""The JSON files of bench/results/: what was measured on a GPU, with which code and on which hardware."""

import hashlib
import json
import os
import platform
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "bench/results"
SOURCE = ("configs", "engine", "kernels", "pipelines")
FORMAT_VERSION = 1
# Set where there is no GPU. Networks and images are then small, and nothing counts as evidence.
REHEARSAL_VARIABLE = "CPNS_BENCH_REHEARSAL"


def code_digest(*paths: str) -> str:
    """Of the files at and below `paths`. A GPU node often has a copy of the tree, and no repository."""
    digest = hashlib.sha256()
    for path in (ROOT / path for path in paths):
        for file in sorted([path, *path.rglob("*")]):
            if file.suffix in (".py", ".yaml"):
                digest.update(file.relative_to(ROOT).as_posix().encode() + file.read_bytes())
    return digest.hexdigest()[:16]


def origin(commit: str) -> dict[str, Any]:
    """Without a GPU, this also makes every later process a rehearsal."""
    import torch

    if not (on_gpu := torch.cuda.is_available()):
        os.environ[REHEARSAL_VARIABLE] = "1"
    return {
        "commit": commit,
        "date": date.today().isoformat(),
        "hardware": torch.cuda.get_device_name() if on_gpu else "no GPU: a rehearsal",
        "cpu": f"{torch.cpu.get_capabilities()['cpu_name']}, {os.cpu_count()} cores",
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("torch", "triton")},
    }


def location(name: str) -> Path:
    return (ROOT / "build/rehearsal" if REHEARSAL_VARIABLE in os.environ else RESULTS) / f"{name}.json"


def read(path: Path, section: str) -> dict[str, Any]:
    return json.loads(path.read_bytes()).get(section, {}) if path.exists() else {}


def record(path: Path, section: str, entries: dict[str, Any]) -> None:
    """Replace entries of the same names. The file is whole whenever the machine goes away."""
    content = json.loads(path.read_bytes()) if path.exists() else {"version": FORMAT_VERSION}
    content[section] = dict(sorted((content.get(section, {}) | entries).items()))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=1) + "\n")
    partial.replace(path)
