"""`cpns add` learns more classes or photos from a finished run."""

import argparse
from collections.abc import Sequence

import numpy as np

from cpns.engine.commands.changes import print_changes
from cpns.engine.commands.status import is_main, user_path
from cpns.engine.commands.trust import add_trust_option


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns add", description="Learn more classes from a finished run.")
    parser.add_argument("run", type=user_path, metavar="RUN")
    parser.add_argument(
        "--data",
        required=True,
        type=user_path,
        metavar="FOLDER",
        help="a subfolder for each class, or a list",
    )
    parser.add_argument("--out", required=True, type=user_path, metavar="NEW_RUN")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for `cpns train`")
    add_trust_option(parser)
    options = parser.parse_intermixed_args(arguments)
    from cpns.engine import api
    from cpns.engine.runs.record import describe_kept_images

    results = api.add(options.run, options.data, options.out, *options.settings)
    if not is_main():
        return
    if "by_class" in results:
        print_changes(results)
    else:
        old, images = results["inherited_tasks"], results["held_out"]
        for name, tasks in (("Old", slice(old)), ("New", slice(old, None))):
            percent = np.average(results["matrix"][-1][tasks], weights=images[tasks])
            classes = sum(results["task_sizes"][tasks])
            print(f"{name} classes ({classes}): {percent:.1f} % of {sum(images[tasks])} held-out images")
    print(f"The new run is in {options.out}")
    if kept := describe_kept_images(results):
        print(kept)
