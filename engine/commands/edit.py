"""`cpns edit` removes, renames or merges a run's classes, or forgets photos."""

import argparse
from collections.abc import Callable, Collection, Sequence
from functools import cache

from cpns.configs.errors import UserError
from cpns.engine.commands.changes import print_changes
from cpns.engine.commands.status import user_path
from cpns.engine.commands.trust import add_trust_option
from cpns.pipelines.index import nfc

Classes = Callable[[], Collection[str]]  # reads them from the run, which only an odd name calls for


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="cpns edit",
        description="Remove, rename or merge a run's classes, or forget photos. Each option may be repeated.",
    )
    parser.add_argument("run", type=user_path, metavar="RUN")
    parser.add_argument("--remove", action="append", default=[], metavar="CLASS")
    parser.add_argument("--rename", action="append", default=[], metavar="OLD=NEW")
    parser.add_argument("--merge", action="append", default=[], metavar="A,B=C")
    parser.add_argument("--forget", action="append", default=[], type=user_path, metavar="PHOTO_OR_FOLDER")
    parser.add_argument("--out", required=True, type=user_path, metavar="NEW_RUN")
    add_trust_option(parser)
    options = parser.parse_args(arguments)
    from cpns.engine import api
    from cpns.engine.storage.run_folder import finished_checkpoint

    classes = cache(lambda: set(map(nfc, finished_checkpoint(options.run)["classes"])))
    rename, merge = _read_renames(options.rename, classes), _read_merges(options.merge, classes)
    results = api.edit(
        options.run, options.out, remove=options.remove, rename=rename, merge=merge, forget=options.forget
    )
    print_changes(results)
    print(f"The new run, of {len(results['classes'])} classes, is in {options.out}")


def _read_renames(pairs: Sequence[str], classes: Classes) -> dict[str, str]:
    """Return each class's new name. If a pair has several `=`, the run's classes tell where it splits."""
    rename: dict[str, str] = {}
    for pair in map(nfc, pairs):
        if not (signs := _places("=", pair)):
            raise UserError(f"Cannot read --rename {pair!r}. Write OLD=NEW.")
        if len(signs) > 1:
            signs = [at for at in reversed(signs) if pair[:at] in classes()] or signs
        if (old := pair[: signs[0]]) in rename:
            raise UserError(f"--rename names {old!r} twice.")
        rename[old] = pair[signs[0] + 1 :]
    return rename


def _read_merges(texts: Sequence[str], classes: Classes) -> dict[str, list[str]]:
    """Return the classes to merge, by their new name. The run's classes tell if a `,` or `=` is in a name."""
    merge: dict[str, list[str]] = {}
    for text in map(nfc, texts):
        if not (signs := _places("=", text)):
            raise UserError(f"Cannot read --merge {text!r}. Write A,B=C.")
        at = next((at for at in reversed(signs) if _split_names(text[:at], classes())), signs[0])
        olds = _split_names(text[:at], classes()) or text[:at].split(",")
        merge.setdefault(text[at + 1 :], []).extend(olds)
    return merge


def _split_names(text: str, classes: Collection[str]) -> list[str] | None:
    """Split a list of known classes at its commas, or return None if it is no such list."""
    for at in _places(",", text):
        if text[:at] in classes and (rest := _split_names(text[at + 1 :], classes)):
            return [text[:at], *rest]
    return [text] if text in classes else None


def _places(character: str, text: str) -> list[int]:
    return [at for at, found in enumerate(text) if found == character]
