"""SIGTERM and Ctrl-C: stop at once where nothing is unsaved, and otherwise after the step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Stopped(KeyboardInterrupt):
    """A signal has stopped the run. A notebook shows it as the interruption that it is."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class StopSignals:
    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self.deferred = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        wanted = (
            (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        )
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
