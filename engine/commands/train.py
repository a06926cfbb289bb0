"""`cpns train`."""

import argparse
import logging
import os
from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from cpns.configs.compose import by_key, load_config
from cpns.configs.errors import UserError
from cpns.configs.schema import Config, for_the_record
from cpns.configs.sweep import run_hydra
from cpns.engine.commands.status import start_log, user_path

EXAMPLES = """examples:
  cpns train +exp=demo
  cpns train +exp=folder data.root=DIR
  cpns train +exp=cifar100_der_cpns split=50-10 seed=2
  cpns train --multirun +exp=demo plugin=none,cpns seed=1,2
  torchrun --nproc-per-node gpu -m cpns.engine.train +exp=imagenet1k_tagfex_cpns data.root=DIR"""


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
    parser.add_argument("--config", action="store_const", const="job", dest="cfg", help="as --cfg job")
    parser.add_argument("--info", "-i", metavar="TOPIC", help="`defaults` lists the sources of the settings")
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
    elif not options.multirun:
        train(load_config(overrides, folder))
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("--multirun gives each run one process. Start it without torchrun.")
    else:
        run_hydra(["--multirun"], overrides, folder, train)


def train(config: Config) -> None:
    from cpns.engine import api  # PyTorch takes seconds, and --help does not need it

    start_log()  # a launcher's job is a new process
    log_results(api.train(config), config.run.dir)


def log_results(results: dict[str, Any], folder: object) -> None:
    from cpns.engine.training.progress import log_time

    summary = "Last %.2f, Avg %.2f, forgetting %.2f. The run is in %s"
    logging.getLogger("cpns").info(summary, results["last"], results["avg"], results["forgetting"], folder)
    log_time(results)
