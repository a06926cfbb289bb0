"""`cpns eval` scores a run's model on labelled images."""

import argparse
import json
import os
from collections.abc import Sequence

from cpns.engine.commands.status import escaped
from cpns.engine.commands.trust import add_trust_option


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="cpns eval",
        usage="cpns eval RUN [FOLDER] [--task N] [--rule RULE] [--json] [--trust-code] [key=value ...]",
        description="Score a run's model on labelled images, or without FOLDER on its own test images.",
    )
    parser.add_argument("run", metavar="RUN")
    parser.add_argument(
        "rest", nargs="*", metavar="FOLDER", help="class folders or a list; then any settings"
    )
    parser.add_argument("--task", type=int, metavar="N", help="the model after task N, counted from 1")
    parser.add_argument("--rule", type=str.lower, help="head or nme (default: that of the run's results)")
    parser.add_argument("--json", action="store_true", help="print all the figures as one JSON object")
    add_trust_option(parser)
    options = parser.parse_intermixed_args(arguments)
    from cpns.engine import api

    data, settings = None, options.rest
    if settings and ("=" not in settings[0] or os.path.exists(settings[0])):
        data, *settings = settings
    found = api.evaluate(options.run, data, *settings, task=options.task, rule=options.rule)
    if options.json:
        print(json.dumps(found))
        return
    for name, percent in found["per_class"].items():
        print(f"{escaped(name)}\t{percent:.1f}")
    print(
        f"After task {found['task']}, by {found['rule']}: {found['accuracy']:.2f} % of "
        f"{found['images']:,} images; top-5 {found['top5']:.2f} %."
    )
    if found["evaluated_on"] == "cross-validation":
        print("That is by cross-validation: the run has learnt every image, and has no test split.")
    if learnt := found["learnt"]:
        print(f"Left out {learnt:,} images that the run has learnt.")
    if unknown := found["unknown"]:
        listed = ", ".join(f"{escaped(name)} ({count:,})" for name, count in unknown.items())
        print(f"Left out {sum(unknown.values()):,} images of {len(unknown)} unknown classes: {listed}")
