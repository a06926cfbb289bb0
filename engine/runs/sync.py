"""`cpns sync`: writes the run that a folder would give. Only its new pictures go through the backbone."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from cpns.configs.compose import require_outside
from cpns.configs.machine_paths import text_without_paths
from cpns.configs.overrides import split_overrides
from cpns.configs.schema import Config
from cpns.configs.stored import restore_config
from cpns.configs.targets import MODEL_SECTIONS
from cpns.configs.warning_log import collecting_warnings
from cpns.engine import __version__
from cpns.engine.closed_form.comparison import changed_outputs, compare_by_class
from cpns.engine.closed_form.fitting import needs_cross_validation
from cpns.engine.closed_form.folder_changes import match_classes, photo_changes, require_most_photos
from cpns.engine.closed_form.learner import read_into
from cpns.engine.closed_form.listing import Listing, list_images
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.methods.build import regrow
from cpns.engine.runs.changes import require_changeable
from cpns.engine.runs.data import convert_for_model
from cpns.engine.runs.preprocessing import settle_bit_depth
from cpns.engine.runs.refit import (
    detach_config,
    named,
    read_source,
    refitted,
    require_features,
    require_untrained_backbone,
    write_run,
)
from cpns.engine.runs.setup import Setup, set_up
from cpns.engine.runs.start import Start
from cpns.engine.runtime.ranks import Ranks, choose_device
from cpns.engine.storage.checkpoint import Checkpoint, StoredFeatures, finished_tasks
from cpns.engine.storage.run_folder import new_run_folder
from cpns.pipelines.datasets.image_folder import load_folder
from cpns.pipelines.decode import UnreadableImages, pillow_limits
from cpns.pipelines.progress import ProgressReporter
from cpns.pipelines.scan import scan_images
from cpns.pipelines.scenario import Scenario, Task

log = logging.getLogger("cpns")


def sync(run: Path, data: Path, out: Path, overrides: Sequence[str], allow_missing: bool) -> dict[str, Any]:
    """Write the run that matches the folder `data` into `out`, whole or not at all. Return its results."""
    require_outside(out, data, "--out")
    require_changeable("sync", split_overrides(overrides))
    before = read_source(run, out)
    stored = require_features(before, "`cpns sync`").state()
    config = _settings(before, data, overrides)
    with pillow_limits(), collecting_warnings() as logged:
        scenario = _list_folder(config)
        listing = list_images(scenario, config.data)
        classes = match_classes(scenario.class_names, listing, before["classes"], stored)
        labels = classes.of_folders[listing.labels]
        listing = replace(listing, labels=labels).select(labels >= 0).distinct(classes.names)
        changes = photo_changes(listing, classes, before["classes"], stored)
        if not allow_missing:
            require_most_photos(changes, stored, data)
        setup = _restore_model(config, before, scenario)
        store = _store_of(listing, stored, setup)
    tested = store.counts(len(classes.names))[1].numpy()
    store.update(aliases=classes.aliases, cross_validated=needs_cross_validation(tested, has_test_split=True))

    after = refitted(before, setup.method, store, setup.runtime.device)
    detach_config(config, after, classes.names, out)
    logged = [text_without_paths(message, [config.data.root]) for message in logged]
    warnings = list(dict.fromkeys([*after["provenance"]["warnings"], *logged]))
    after = named(after, classes.names, config) | {
        "provenance": after["provenance"] | {"cpns_version": __version__, "warnings": warnings},
        "evaluated_on": scenario.evaluated_on,
        "partial_benchmark": False,
    }
    with new_run_folder(out) as folder:
        results = write_run(folder, after, config, setup.method.rule)
    return results | {
        "changes": changes,
        "outputs": changed_outputs(before["classes"], classes.of_old_classes),
        "by_class": compare_by_class(before, after, classes.of_old_classes),
    }


def _settings(before: Checkpoint, data: Path, overrides: Sequence[str]) -> Config:
    """Return the run's settings for the folder `data`, without how its machine computed."""
    defaults = ["runtime=fast", "data.loader=auto", "data.workers=null", "run.name=null"]
    config = restore_config(before["config"], [*defaults, *overrides], builds=MODEL_SECTIONS)
    config.data = replace(
        config.data, dataset="folder", root=str(data.absolute()), validation=0.0, _target_=None, options={}
    )
    return config


def _list_folder(config: Config) -> Scenario:
    """Return the folder as one task, with its classes as the folder names them."""
    dataset = load_folder(Path(str(config.data.root)), settings=config.data, skip_empty=True)
    tasks = [Task(0, 0, len(dataset.class_names))]
    return Scenario(
        dataset.class_names,
        tasks,
        dataset.train,
        dataset.test,
        has_test_split=dataset.has_test_split,
        test_name=dataset.test_name,
    )


def _restore_model(config: Config, before: Checkpoint, scenario: Scenario) -> Setup:
    ranks = Ranks(choose_device(config.runtime.device))
    setup = set_up(config, ranks, Start("added", before, scenario=scenario))
    regrow(setup.method, finished_tasks(before), config.seed)
    require_untrained_backbone(setup.method, "`cpns sync`")
    setup.method.load_state_dict(before["model"])
    setup.runtime.place(setup.method.eval())
    return setup


def _store_of(listing: Listing, stored: StoredFeatures, setup: Setup) -> FeatureStore:
    """Return the listed images with their features, which only those of new content have to be read for."""
    config, rows, store = setup.config, listing.rows_in(stored), FeatureStore()
    new = listing.select(rows < 0)
    train, test = (
        images.select(new.ids[new.is_test == is_test])
        for is_test, images in enumerate(setup.scenario.splits.values())
    )
    scan = scan_images(replace(setup.scenario, train=train, test=test), own_images=True)
    if scan.faults:
        raise UnreadableImages(scan.faults)
    settle_bit_depth(config, scan, has_begun=False)
    scenario = convert_for_model(setup.scenario, config)
    listing = listing.with_hashes(scenario, stored)
    store.append(stored["values"][rows[rows >= 0]], listing.select(rows >= 0).columns())
    log.info("%s of the %s images go through the backbone", f"{len(new):,}", f"{len(listing):,}")
    if len(new):
        with ExitStack() as stack, ProgressReporter(True).track("new photos", len(new), "images") as advance:
            loader = setup.open_loader(scenario.train, stack)
            read = FeatureReader(loader, setup.runtime, min(config.eval.batch_size, len(new)))
            extractors = setup.method.classifier().extractors
            rounds = read_into(store, listing.select(rows < 0), scenario, read, extractors)
            for count in stack.enter_context(closing(rounds)):
                advance(count)
    return store
