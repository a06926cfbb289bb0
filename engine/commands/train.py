"""`cpns train`."""

import argparse
import logging
from collections import Counter
from collections.abc import Sequence

from omegaconf import OmegaConf

from cpns.configs.compose import by_key, load_config
from cpns.configs.errors import UserError
from cpns.configs.schema import Config, for_the_record
from cpns.configs.sweep import run_hydra
from cpns.engine.commands.status import is_main, start_log, user_path
from cpns.engine.runtime.launcher import read_placement

EXAMPLES = """examples:
  cpns train +exp=demo
  cpns train +exp=photos data.root=DIR
  cpns train +exp=cifar100_der_cpns split=50-10 seed=2
  cpns train --multirun +exp=demo plugin=none,cpns seed=1,2
  torchrun --nproc-per-node gpu -m cpns.engine.train +exp=imagenet1k_tagfex_cpns data.root=DIR
  srun --ntasks-per-node 8 --gpus-per-node 8 cpns train +exp=imagenet1k_tagfex_cpns data.root=DIR"""


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="cpns train",
        usage="cpns train +exp=NAME [key=value ...]",
        description="Trains a preset, or goes on with it if its folder holds a checkpoint.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--multirun", "-m", action="store_true", help="one run for each of key=a,b,...")
    parser.add_argument(
        "--config-dir", "-cd", type=user_path, metavar="DIR", help="also find presets in DIR/exp/"
    )
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="print the settings and stop")
    parser.add_argument("--info", "-i", metavar="TOPIC", help="`defaults` lists the sources of the settings")
    parser.add_argument("--plan", action="store_true", help="print the stages and their cost, and stop")
    options, overrides = parser.parse_known_args(arguments)
    folder = options.config_dir
    for key in (
        key
        for key in by_key(overrides)
        if key.startswith("hydra.run") or (key.startswith("hydra") and not options.multirun)
    ):
        logging.getLogger("cpns").warning("%s has no effect here. A run's folder is run.dir.", key)
    if options.cfg == "job":
        print(OmegaConf.to_yaml(for_the_record(load_config(overrides, folder))), end="")
    elif options.cfg or options.info:
        run_hydra(
            ["--cfg", options.cfg] if options.cfg else ["--info", options.info], overrides, folder, train
        )
    elif options.plan and not options.multirun:
        plan(load_config(overrides, folder))
    elif not options.multirun:
        from cpns.engine import api  # PyTorch takes seconds, and --help does not need it

        api.train(*overrides, config_dir=folder)
    elif read_placement().world_size > 1:
        raise UserError("--multirun gives each run one process. Start it without torchrun or srun.")
    else:
        run_hydra(["--multirun"], overrides, folder, plan if options.plan else train)


def train(config: Config) -> None:
    """A job of a sweep, which a launcher may run in a new process."""
    from cpns.engine.runs.train import start_run

    start_log()
    start_run(config)


def plan(config: Config) -> None:
    from cpns.engine.runs.plan import estimate_run
    from cpns.engine.training.progress import duration

    estimate = estimate_run(config)
    lines, steps, seconds = (
        ["Task  Classes  Stage            Images       Steps  Time"],
        0,
        estimate.start_seconds,
    )
    for task, stages, besides in estimate.tasks:
        start = f"{task.index + 1:>4}  {task.num_seen:>7,}"
        for stage, taken in stages:
            lines.append(
                f"{start}  {stage.name:<12} {stage.images:>10,} {stage.steps:>11,}  {duration(taken)}"
            )
            steps, seconds = steps + stage.steps, seconds + taken
        lines.append(f"{start}  {'herding and scoring':<35}  {duration(besides)}")
        seconds += besides
    memory = f"{estimate.peak_bytes / 1e9:.1f} GB of memory"
    if estimate.flops:
        parts: Counter[str] = Counter()
        for counted in estimate.flops.values():
            parts.update(counted.parts)
        shares = ", ".join(f"{name} {flops / 1e15:.4g}" for name, flops in parts.items() if flops)
        solving = ", and the solving besides" if estimate.solves else ""
        lines.append(f"{parts.total() / 1e15:.4g} PFLOP ({shares}){solving}.")
    if is_main():
        print(
            *lines,
            f"{steps:,} steps in about {duration(seconds)}, with {memory} ({estimate.device}).",
            sep="\n",
        )
