"""`cpns train`, and the script that torchrun starts."""

import logging
import os
import sys
from collections.abc import Sequence

from cpns.pipelines.errors import UserError

USAGE = """usage: cpns train +exp=NAME [key=value ...]

Trains a preset, or goes on with it if its folder holds a checkpoint. For example:

  cpns train +exp=demo
  cpns train +exp=cifar100_der_cpns split=50-10 seed=2
  torchrun --nproc-per-node 8 -m cpns.engine.train +exp=imagenet1k_tagfex_cpns data.root=DIR

  --config   print the settings and stop"""


def main(arguments: Sequence[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return 0
    log = logging.getLogger("cpns")
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    try:
        _train(arguments, log)
    except UserError as error:
        print(f"error: {error}", *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on after the last finished task.", file=sys.stderr)
        return 130
    return 0


def _train(arguments: Sequence[str], log: logging.Logger) -> None:
    from omegaconf import OmegaConf

    from cpns.engine.settings import load_config

    config = load_config([argument for argument in arguments if argument != "--config"])
    if "--config" in arguments:
        print(OmegaConf.to_yaml(config), end="")
        return

    # PyTorch takes seconds to import, and a mistake in the settings should not wait for it.
    import torch

    from cpns.engine.ranks import join_ranks
    from cpns.engine.run import run

    try:
        with join_ranks(config.runtime.device) as ranks:
            results = run(config, ranks)
    except torch.OutOfMemoryError as error:
        raise UserError(f"Use more GPUs, or lower train.batch_size.\n{error}") from error
    summary = "Last %.2f, Avg %.2f, forgetting %.2f. The run is in %s"
    log.info(summary, results["last"], results["avg"], results["forgetting"], config.run.dir)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
