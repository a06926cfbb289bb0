"""`cpns review` lists the labels that are probably wrong, and the classes that are confused."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from cpns.engine.analysis.table import format_table
from cpns.engine.commands.status import escaped, user_path
from cpns.engine.commands.trust import add_trust_option

_PHOTOS_SHOWN, _PAIRS_SHOWN = 20, 5


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="cpns review",
        description="Find wrong labels, copies with two labels and confused classes, by cross-validation.",
    )
    parser.add_argument("run", type=user_path, metavar="RUN")
    parser.add_argument(
        "--json", action="store_true", help="one object for each photo, the most doubtful first"
    )
    parser.add_argument("--out", type=user_path, metavar="PAGE.html", help="write a page with the pictures")
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        type=user_path,
        metavar="FOLDER",
        help="where the photos are, if they have moved or were added from several folders; may be repeated",
    )
    add_trust_option(parser)
    options = parser.parse_args(arguments)
    from cpns.engine import api

    found = api.review(options.run, options.out, data=options.data)
    if options.json:
        for photo in found["photos"]:
            print(json.dumps(photo))
        return
    _print_photos(found["photos"], found["learnt"])
    for pair in found["confused"][:_PAIRS_SHOWN]:
        print(escaped("{label} is taken for {taken_for} in {photos:,} of {of:,} photos.".format(**pair)))
    if options.out:
        print(f"The page is {options.out}")


def _print_photos(photos: list[dict[str, Any]], learnt: int) -> None:
    rest = (
        f" These are the first {_PHOTOS_SHOWN}, and --json lists all." if len(photos) > _PHOTOS_SHOWN else ""
    )
    print(f"Doubtful labels: {len(photos):,} of {learnt:,}.{rest}")
    rows = [
        [photo["label"], photo["suggested"], f"{photo['probability']:.2f}", photo["path"] or "-"]
        for photo in photos[:_PHOTOS_SHOWN]
    ]
    if rows:
        cells = [list(map(escaped, row)) for row in rows]
        print(format_table(["Label", "Suggested", "Probability", "Photo"], cells, align="llrl"))
    pairs: dict[frozenset[str], list[str]] = {}  # both photos of a pair may be doubtful
    for photo in photos:
        if photo["copies"]:
            pair = [f"{each['path']} ({each['label']})" for each in (photo, photo["copies"][0])]
            pairs.setdefault(frozenset(pair), pair)
    for first, second in list(pairs.values())[:_PHOTOS_SHOWN]:
        print(escaped(f"Two labels: {first} and {second}"))
