"""What a change to the layout must leave alone. `python tests/pinned.py` records what is not yet recorded."""

import hashlib
import json
from dataclasses import asdict
from tempfile import TemporaryDirectory

from cpns.configs.compose import load_config
from cpns.configs.fields import flatten
from cpns.configs.schema import learning_settings
from cpns.engine.analysis.report.published import published_table
from cpns.engine.runs.preprocessing import settle_preprocessing
from support import PAIRS, ROOT, SOLVED, logged, train

FILE = ROOT / "tests/fixtures/pinned.json"
REPORTS_PRESETS = ROOT / "engine/analysis/report/presets.json"
SPLITS = {
    "cifar100": ["10-10", "50-10", "50-5", "50-2"],
    "imagenet100": ["10-10", "50-10", "50-5", "50-2"],
    "imagenet1k": ["100-100", "500-100", "500-50", "500-20"],
    "cub200": ["100-20"],
}
OWN = ["demo", "folder data.root=DIR", "cifar100_best", "cifar100_small", "cifar100_mini"]
PRESETS = [
    *(f"{name} method={method} plugin={plugin}" for name in OWN for method, plugin in PAIRS),
    *(
        f"{dataset}_{method}_{plugin}".removesuffix("_none") + split
        for dataset, splits in SPLITS.items()
        for split in ("", *(f" split={split}" for split in splits))
        for method, plugin in PAIRS
    ),
]
LATER = (
    "runtime.steps_ahead",
    "run.source",
    "data.transparency",
    "data.bit_depth",
    "data.name",
    "data._target_",
    "model._target_",
)
LATER += ("run.name", "run.keep_tasks", "run.start_from", "run.start_after", "plugin.epsilon")
LATER += ("augment.interpolation", "augment.eval_crop")


def digest(preset):
    """Of every setting of the first release, the run's folder among them."""
    settle_preprocessing(config := load_config(f"+exp={preset}".split()))
    settings = flatten(asdict(config))
    kept = sorted(item for item in settings.items() if item[0] not in LATER)
    return hashlib.sha256(json.dumps(kept).encode()).hexdigest()[:12]


def curves(folder, method, plugin):
    """Each loss term at every step of three tasks. The rate is low, so that rounding does not grow."""
    slowly = ("train.first.lr=0.01", "train.later.lr=0.01", "train.max_steps=2", "run.log_every=1")
    train(folder, f"method={method}", f"plugin={plugin}", *slowly)
    steps = ("accuracy/", "indicator")  # these jump where two logits tie
    return {tag: values for tag, values in logged(folder).items() if not any(word in tag for word in steps)}


def presets_for_reports():
    """Each published preset, and each command that has a published figure, by what differs from DER's."""
    names = [preset for preset in PRESETS if " " not in preset and preset not in OWN]
    names += [f"{dataset}_{method}" for dataset in SPLITS for method in SOLVED]
    names += [arguments for source in published_table()["sources"] for arguments in source["figures"]]
    der, *others = (
        learning_settings(asdict(load_config(f"+exp={name}".split()))) for name in ["cifar100_der", *names]
    )
    own = [{key: value for key, value in each.items() if (key, value) not in der.items()} for each in others]
    return dict(zip(names, own, strict=True)) | {"cifar100_der": der}


def write(file, entries):
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        losses = {"-".join(pair): curves(f"{scratch}/{'-'.join(pair)}", *pair) for pair in PAIRS}
    write(FILE, losses | {preset: digest(preset) for preset in PRESETS} | json.loads(FILE.read_bytes()))
    write(REPORTS_PRESETS, presets_for_reports())
