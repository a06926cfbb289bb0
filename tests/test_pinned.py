"""Loss curves and settings, as the first release had them."""

import json

import pytest

import pinned

RECORDED = json.loads(pinned.FILE.read_bytes())


@pytest.mark.parametrize("pair", [name for name, entry in RECORDED.items() if isinstance(entry, dict)])
@pytest.mark.sampled(3)
def test_every_loss_follows_its_recorded_curve(tmp_path, pair):
    found, recorded = pinned.curves(tmp_path, *pair.split("-")), RECORDED[pair]
    assert found == {tag: pytest.approx(values, rel=5e-3, abs=1e-4) for tag, values in recorded.items()}


@pytest.mark.parametrize("stride", [20, pytest.param(1, marks=pytest.mark.slow)])
def test_every_preset_has_its_recorded_settings(stride):
    presets = [name for name, entry in RECORDED.items() if isinstance(entry, str)][::stride]
    assert presets and not [preset for preset in presets if pinned.digest(preset) != RECORDED[preset]]


@pytest.mark.slow
def test_the_presets_that_reports_read_are_those_that_are_composed():
    assert json.loads(pinned.REPORTS_PRESETS.read_bytes()) == pinned.presets_for_reports()
