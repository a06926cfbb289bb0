"""The option `--trust-code`, which `cli.main` takes from the arguments of every command."""

import argparse

TRUST_OPTION = "--trust-code"


def add_trust_option(parser: argparse.ArgumentParser) -> None:
    """List the option in the help of a command that builds a stored run's model."""
    parser.add_argument(
        TRUST_OPTION, action="store_true", help="import the classes from outside cpns that the run names"
    )
