"""`cpns add` as a script, which torchrun can start."""

import sys

from cpns.engine.cli import main

if __name__ == "__main__":
    sys.exit(main(["add", *sys.argv[1:]]))
