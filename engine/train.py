"""Runs `cpns train` as a script, which torchrun can start."""

import sys

from cpns.engine.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
