"""`cpns train`, and the script that torchrun starts."""

import logging
import sys
from collections.abc import Sequence

from cpns.engine.cli import exit_status

USAGE = """usage: cpns train +exp=NAME [key=value ...]

Trains a preset, or goes on with it if its folder holds a checkpoint. For example:

  cpns train +exp=demo
  cpns train +exp=folder data.root=DIR
  cpns train +exp=cifar100_der_cpns split=50-10 seed=2
  torchrun --nproc-per-node 8 -m cpns.engine.train +exp=imagenet1k_tagfex_cpns data.root=DIR

  --config   print the settings and stop"""


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return
    from omegaconf import OmegaConf

    from cpns.engine.settings import load_config

    config = load_config([argument for argument in arguments if argument != "--config"])
    if "--config" in arguments:
        print(OmegaConf.to_yaml(config), end="")
        return

    # PyTorch takes seconds to import, and a mistake in the settings should not wait for it.
    from cpns.engine.progress import log_time
    from cpns.engine.ranks import join_ranks
    from cpns.engine.run import run

    with join_ranks(config.runtime.device) as ranks:
        results = run(config, ranks)
    summary = "Last %.2f, Avg %.2f, forgetting %.2f. The run is in %s"
    logging.getLogger("cpns").info(
        summary, results["last"], results["avg"], results["forgetting"], config.run.dir
    )
    log_time(results)


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(sys.argv[1:])))
