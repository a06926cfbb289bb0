import logging
import sys

import pytest

from cpns.pipelines import progress


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminal_gets_a_bar_and_a_file_gets_a_line_a_minute(
    monkeypatch, caplog, capsys, enabled, terminal
):
    now = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    reporter = progress.ProgressReporter(enabled)
    with caplog.at_level(logging.INFO, "cpns"), reporter.track("100% cats", 5000, "images") as advance:
        for _ in range(5):
            now[0] += 30
            advance(1000)
    lines = [f"100% cats: {done},000 of 5,000 images" for done in (2, 4)]
    assert caplog.messages == (lines if enabled and not terminal else [])
    assert ("0/5000" in capsys.readouterr().err) == (enabled and terminal)
