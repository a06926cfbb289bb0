"""`cpns train` trains a preset, or prints its settings or its cost."""

import argparse
import logging
import shlex
from collections import Counter
from collections.abc import Sequence

from omegaconf import OmegaConf

from cpns.configs.compose import load_config
from cpns.configs.errors import UserError
from cpns.configs.overrides import as_plain_text, is_bare_text, quoted, split_overrides
from cpns.configs.schema import Config, effective_config, keys_where
from cpns.configs.sweep import run_hydra
from cpns.engine.commands.status import is_main, start_log, user_path
from cpns.engine.commands.trust import add_trust_option
from cpns.engine.runtime.launcher import read_placement
from cpns.pipelines.datasets.choices import Ambiguous

EXAMPLES = """examples:
  cpns train +exp=demo
  cpns train +exp=photos data.root=DIR
  cpns train +exp=cifar100_der_cpns split=50-10 seed=2
  cpns train --multirun +exp=demo plugin=none,cpns seed=1,2
  torchrun --nproc-per-node gpu -m cpns.engine.train +exp=imagenet1k_tagfex_cpns data.root=DIR
  srun --ntasks-per-node 8 --gpus-per-node 8 cpns train +exp=imagenet1k_tagfex_cpns data.root=DIR"""


def _parser() -> argparse.ArgumentParser:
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
    add_trust_option(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    options, overrides = _parser().parse_known_args(arguments)
    for key in split_overrides(overrides):
        if key.startswith("hydra.run") or (key.startswith("hydra") and not options.multirun):
            logging.getLogger("cpns").warning("%s has no effect here. A run's folder is run.dir.", key)
    job = plan if options.plan else train
    if options.cfg == "job":
        settings = effective_config(load_config(overrides, options.config_dir))
        print(OmegaConf.to_yaml(as_plain_text(settings)), end="")
    elif options.cfg or options.info:
        flags = ["--cfg", options.cfg] if options.cfg else ["--info", options.info]
        run_hydra(flags, overrides, options.config_dir, job)
    elif not options.multirun:
        try:
            job(load_config(overrides, options.config_dir))
        except Ambiguous as error:
            if read_placement().world_size == 1:  # a launcher's own arguments are not known here
                error.commands = {setting: _command_with(setting, arguments) for setting in error.choices}
            raise
    elif read_placement().world_size > 1:
        raise UserError("--multirun gives each run one process. Start it without torchrun or srun.")
    else:
        run_hydra(["--multirun"], overrides, options.config_dir, job)


def _command_with(setting: str, arguments: Sequence[str]) -> str:
    """Return this command with one text setting changed, quoted for Hydra and then for a shell."""
    key, _, text = setting.partition("=")
    value = as_plain_text(text)
    others = [argument for argument in arguments if argument.lstrip("+").partition("=")[0] != key]
    needs_quotes = key in keys_where(path=True) and not is_bare_text(key, value)
    setting = f"{key}={quoted(value) if needs_quotes else value}"
    return shlex.join(["cpns", "train", *others, setting])


# These two import PyTorch only when they are called, so that the settings are checked without it.


def train(config: Config) -> None:
    """Train one run. A sweep's launcher may call this in a new process, which has no log yet."""
    from cpns.engine.runs.train import start_run
    from cpns.engine.runtime.process import preserve_global_state

    start_log()
    with preserve_global_state():
        start_run(config)


def plan(config: Config) -> None:
    """Print a run's stages, and what they are expected to cost."""
    from cpns.engine.analysis.table import format_table
    from cpns.engine.runs.plan import estimate_run
    from cpns.engine.training.progress import duration
    from cpns.pipelines.decode import pillow_limits

    with pillow_limits():
        estimate = estimate_run(config)
    if not is_main():
        return
    rows, steps, seconds = [], 0, estimate.start_seconds
    for task, stages, besides in estimate.tasks:
        start = [str(task.index + 1), f"{task.num_seen:,}"]
        for stage, taken in stages:
            rows.append([*start, stage.name, f"{stage.images:,}", f"{stage.steps:,}", duration(taken)])
            steps, seconds = steps + stage.steps, seconds + taken
        rows.append([*start, "herding and scoring", "", "", duration(besides)])
        seconds += besides
    print(format_table(["Task", "Classes", "Stage", "Images", "Steps", "Time"], rows, align="rrlrrl"))
    if estimate.flops:
        parts: Counter[str] = Counter()
        for counted in estimate.flops.values():
            parts.update(counted.parts)
        shares = ", ".join(f"{name} {flops / 1e15:.4g}" for name, flops in parts.items() if flops)
        solving = ", and the solving besides" if estimate.solves else ""
        print(f"{parts.total() / 1e15:.4g} PFLOP ({shares}){solving}.")
    memory = f"{estimate.peak_bytes / 1e9:.1f} GB of memory"
    print(f"{steps:,} steps in about {duration(seconds)}, with {memory} ({estimate.device}).")
