"""The `cpns` command."""

import argparse
import sys

from cpns.engine import train


def main() -> int:
    parser = argparse.ArgumentParser(prog="cpns", description="Class-incremental learning.")
    parser.add_argument("command", choices=["train"], help="see `cpns train --help`")
    parser.parse_args(sys.argv[1:2])
    return train.main(sys.argv[2:])
