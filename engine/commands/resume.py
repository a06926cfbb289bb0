"""`cpns resume` goes on with a run, from its folder."""

import argparse
from collections.abc import Sequence

from cpns.engine.commands.status import user_path
from cpns.engine.commands.trust import add_trust_option


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns resume", description="Go on with a run, from its folder.")
    parser.add_argument("run", type=user_path, metavar="RUN")
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", help="those that may change, as data.root"
    )
    add_trust_option(parser)
    options = parser.parse_args(arguments)
    from cpns.engine import api

    api.resume(options.run, *options.settings)
