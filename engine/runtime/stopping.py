"""SIGTERM and Ctrl-C: stop at once where nothing is unsaved, and otherwise after the step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Stopped(KeyboardInterrupt):
    """A signal has stopped the run. It is a KeyboardInterrupt, so a notebook shows it as one."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class StopSignals:
    """Raises Stopped on a signal. While `deferred` is set, it waits for `stop_if_asked` instead."""

    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self.deferred = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()
        wanted = (signal.SIGTERM, signal.SIGINT) if is_main_thread else ()
        before = {number: signal.signal(number, self._handle) for number in wanted}
        try:
            yield
        except RuntimeError as error:
            if self.received:  # another rank stopped first, and left this one inside a collective
                raise Stopped(self.received) from error
            raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def stop_if_asked(self) -> None:
        self.deferred = False
        if self.received:
            raise Stopped(self.received)

    def _handle(self, number: int, _frame: object) -> None:
        # A second signal, such as torchrun's when another rank has gone, must not cut the last save short.
        if not self.received:
            self.received = number
            if not self.deferred:
                raise Stopped(number)
