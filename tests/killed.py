"""`cpns train` with a signal for one rank: `killed.py SIGNAL RANK MOMENT DELAY SETTINGS...`.

A moment is `write`, `workers`, `herding` or a stage's name, perhaps with `:STEPS` done in it. The signal
follows it by DELAY seconds.
"""

import os
import signal
import sys
import threading
import time

from cpns.engine import cli
from cpns.engine.memory import exemplars
from cpns.engine.runtime.launcher import read_placement
from cpns.engine.training import monitor, saver

name, rank, moment, delay, *settings = sys.argv[1:]


def send():
    print(f"sending {name}", flush=True)
    os.kill(os.getpid(), signal.Signals[name])


def trap(owner, function, reached):
    original, timer = getattr(owner, function), threading.Timer(float(delay), send)

    def trapped(*arguments):
        if reached(*arguments) and not timer.ident:
            timer.start()
        return original(*arguments)

    setattr(owner, function, trapped)


def die_with_half_a_checkpoint(descriptor):
    if "task-" in os.readlink(f"/proc/self/fd/{descriptor}"):
        time.sleep(float(delay))
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        send()


def signal_before_the_pool_knows_its_thread(thread, start=threading.Thread.start):
    start(thread)
    if thread.name.startswith("cpns-pillow"):
        time.sleep(float(delay))
        send()


if ":" in moment:
    saver._SECONDS_BETWEEN_SYNCS = 0  # or so short a stage would end before the ranks met
if read_placement().rank == int(rank):
    if moment == "write":
        os.fsync = die_with_half_a_checkpoint
    elif moment == "workers":
        threading.Thread.start = signal_before_the_pool_knows_its_thread
    elif moment == "herding":
        trap(exemplars.Memory, "update", lambda *_: True)
    else:
        wanted, _, steps = moment.partition(":")
        trap(
            monitor.StageMonitor,
            "after_step",
            lambda stage, *_: stage._name == wanted and stage._done >= int(steps or 0),
        )
sys.exit(cli.main(["train", *settings]))
