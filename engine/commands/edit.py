"""`cpns edit` removes or renames a run's classes."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from cpns.configs.errors import UserError
from cpns.engine.commands.changes import print_by_class
from cpns.engine.commands.status import user_path
from cpns.pipelines.index import nfc


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns edit", description="Remove or rename a run's classes.")
    parser.add_argument("run", type=user_path, metavar="RUN")
    parser.add_argument("--remove", action="append", default=[], metavar="CLASS", help="may be repeated")
    parser.add_argument("--rename", action="append", default=[], metavar="OLD=NEW", help="may be repeated")
    parser.add_argument("--out", required=True, type=user_path, metavar="NEW_RUN")
    options = parser.parse_args(arguments)
    from cpns.engine import api

    rename = _read_renames(options.rename, options.run)
    results = api.edit(options.run, options.out, remove=options.remove, rename=rename)
    if "by_class" in results:
        print_by_class(results["by_class"])
    print(f"The new run, of {len(results['classes'])} classes, is in {options.out}")


def _read_renames(pairs: Sequence[str], run: Path) -> dict[str, str]:
    """Return each class's new name. If a pair has several `=`, the run's classes tell where it splits."""
    from cpns.engine.storage.run_folder import finished_checkpoint

    rename: dict[str, str] = {}
    for pair in map(nfc, pairs):
        if not (signs := [at for at, character in enumerate(pair) if character == "="]):
            raise UserError(f"Cannot read --rename {pair!r}. Write OLD=NEW.")
        if len(signs) > 1:
            classes = set(map(nfc, finished_checkpoint(run)["classes"]))
            signs = [at for at in reversed(signs) if pair[:at] in classes] or signs
        if (old := pair[: signs[0]]) in rename:
            raise UserError(f"--rename names {old!r} twice.")
        rename[old] = pair[signs[0] + 1 :]
    return rename
