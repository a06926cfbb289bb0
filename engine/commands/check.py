"""`cpns check` tests a user's method or plug-in."""

import argparse
import logging
from collections.abc import Sequence

from cpns.configs.errors import UserError


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns check", description="Test a method or a plug-in of your own.")
    parser.add_argument(
        "settings", nargs="+", metavar="key=value", help="as for `cpns train`, with +exp=demo"
    )
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="also find presets in DIR/exp/")
    options = parser.parse_intermixed_args(arguments)
    from cpns.engine import api

    logging.getLogger("cpns").setLevel(logging.WARNING)  # it trains a dozen short runs
    if problems := api.check(*options.settings, config_dir=options.config_dir):
        raise UserError("\n  ".join(["The method does not do all that the engine needs of it.", *problems]))
    print(
        "It resumes exactly, has the same loss on 1 and 2 ranks, and reads no value that it has not declared."
    )
