"""The records in bench/results/: what was measured, with which code and on which hardware."""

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
# Set where there is no GPU. Networks and images are then small, and nothing is written to `RESULTS`.
REHEARSAL_VARIABLE = "CPNS_BENCH_REHEARSAL"


def code_digest() -> str:
    """Hash the source, tests and benchmarks. A GPU node often has a copy of the tree, and no repository."""
    digest = hashlib.sha256()
    for folder in ("configs", "engine", "kernels", "pipelines", "tests", "bench"):
        for file in sorted((ROOT / folder).rglob("*")):
            if file.suffix in (".py", ".c", ".yaml"):
                digest.update(file.relative_to(ROOT).as_posix().encode() + file.read_bytes())
    return digest.hexdigest()[:16]


def origin(commit: str, needs_gpu: bool = True) -> dict[str, Any]:
    """Describe this code and machine. If a needed GPU is missing, make every later process a rehearsal."""
    import torch

    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    if needs_gpu and hardware == "CPU":
        hardware, os.environ[REHEARSAL_VARIABLE] = "no GPU: a rehearsal", "1"
    return {
        "commit": commit,
        "code": code_digest(),
        "date": date.today().isoformat(),
        "hardware": hardware,
        "cpu": f"{torch.cpu.get_capabilities()['cpu_name']}, {os.cpu_count()} cores",
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("torch", "triton")},
    }


def results_folder() -> Path:
    return ROOT / "build/rehearsal" if REHEARSAL_VARIABLE in os.environ else RESULTS


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def write(path: Path, record: dict[str, Any]) -> None:
    """Replace the file in one step, so that it is whole whenever the machine goes away."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    partial.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    partial.replace(path)
