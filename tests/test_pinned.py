"""Loss curves, as the first release had them."""

import json

import pytest

import pinned

RECORDED = json.loads(pinned.FILE.read_bytes())


@pytest.mark.parametrize("pair", RECORDED)
@pytest.mark.sampled(3)
def test_every_loss_follows_its_recorded_curve(tmp_path, pair):
    found, recorded = pinned.curves(tmp_path, *pair.split("-")), RECORDED[pair]
    assert found == {tag: pytest.approx(values, rel=5e-3, abs=1e-4) for tag, values in recorded.items()}
