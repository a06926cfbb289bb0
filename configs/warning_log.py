"""Collects the warnings that are logged, so that a run can store them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


class _Collector(logging.Filter):
    """A filter, since a handler would stop Python from printing warnings where logging is not set up."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            self.messages.append(record.getMessage())
        return True


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yield a list that grows by each warning of the logger "cpns", even if a program has silenced that."""
    log, collector = logging.getLogger("cpns"), _Collector()
    level, shown = log.level, log.getEffectiveLevel()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= shown

    log.filters.insert(0, collector)  # ahead of any filter that drops the record
    log.addFilter(is_shown)
    log.setLevel(min(shown, logging.WARNING))
    try:
        yield collector.messages
    finally:
        log.setLevel(level)
        log.removeFilter(collector)
        log.removeFilter(is_shown)
