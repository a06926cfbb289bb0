"""`cpns sync` makes a run on a frozen backbone match its folder of photos."""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from cpns.engine.commands.changes import print_changes
from cpns.engine.commands.status import escaped, user_path
from cpns.engine.commands.trust import add_trust_option
from cpns.pipelines.index import name_list

_SHOWN = 10


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="cpns sync",
        description="Make a run match a folder: learn its new photos and labels, and forget those it lacks.",
    )
    parser.add_argument("run", type=user_path, metavar="RUN")
    parser.add_argument(
        "--data", required=True, type=user_path, metavar="FOLDER", help="all the photos, as for `cpns train`"
    )
    parser.add_argument("--out", required=True, type=user_path, metavar="NEW_RUN")
    parser.add_argument(
        "--allow-missing", action="store_true", help="go on though the folder lacks most of the run's photos"
    )
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", help="method.lam, or how this machine computes"
    )
    add_trust_option(parser)
    options = parser.parse_intermixed_args(arguments)
    from cpns.engine import api

    results = api.sync(
        options.run, options.data, options.out, *options.settings, allow_missing=options.allow_missing
    )
    for line in list(_describe(results["changes"])) or ["No photo has changed."]:
        print(escaped(line))
    print_changes(results)
    print(f"The new run is in {options.out}")


def _describe(changes: dict[str, Any]) -> Iterator[str]:
    for kind in ("new", "changed", "moved", "deleted"):
        places = Counter(
            f"from {photo['was']} to {photo['label']}" if kind == "moved" else f"in {photo['label']}"
            for photo in changes[kind]
        )
        if counts := [f"{count:,} {place}" for place, count in places.most_common()]:
            yield f"{kind.capitalize()} photos: {name_list(counts, _SHOWN)}"
    if changes["now_learnt"]:
        yield f"Photos that were held out and are now learnt: {changes['now_learnt']:,}"
    if changes["now_held_out"]:
        yield f"Photos that were learnt and are now test images: {changes['now_held_out']:,}"
    renamed = [f"{old} to {new}" for old, new in changes["renamed_classes"].items()]
    for kind, names in (
        ("New", changes["new_classes"]),
        ("Vanished", changes["vanished_classes"]),
        ("Renamed", renamed),
    ):
        if names:
            yield f"{kind} classes: {name_list(names, _SHOWN)}"
