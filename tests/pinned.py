"""The loss curves that no change may move. `python tests/pinned.py` records those of a new method."""

import json
from tempfile import TemporaryDirectory

from support import PAIRS, ROOT, logged, train

FILE = ROOT / "tests/fixtures/pinned.json"


def curves(folder, method, plugin):
    """Each loss term at every step of three tasks. The rate is low, so that rounding does not grow."""
    slowly = ("train.first.lr=0.01", "train.later.lr=0.01", "train.max_steps=2", "run.log_every=1")
    as_recorded = ["plugin.condition_on_task=false"] * (plugin == "cafeboost")
    train(folder, f"method={method}", f"plugin={plugin}", *slowly, *as_recorded)
    steps = ("accuracy/", "indicator")  # these jump where two logits tie
    return {tag: values for tag, values in logged(folder).items() if not any(word in tag for word in steps)}


if __name__ == "__main__":
    recorded = json.loads(FILE.read_bytes())
    for pair in PAIRS:
        if (name := "-".join(pair)) not in recorded:
            with TemporaryDirectory() as scratch:
                recorded[name] = curves(scratch, *pair)
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in recorded.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
