"""A run's folder on a file system that refuses `flock`."""

import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from cpns.configs.errors import UserError
from cpns.engine.storage.fingerprint import read_unreadable, write_unreadable
from cpns.engine.storage.run_folder import RunFolder
from cpns.pipelines import locking

LEASE_SECONDS = 1.5
# Its other host name keeps this process from asking the kernel whether it is alive.
ON_ANOTHER_NODE = f"""
import errno, fcntl, pathlib, socket, sys
socket.gethostname = lambda: "another-node"
from cpns.pipelines import locking
def flock(*_): raise OSError(errno.ENOLCK, "")
fcntl.flock, locking.LEASE_SECONDS = flock, {LEASE_SECONDS}
with locking.locked(pathlib.Path(sys.argv[1])) as still_held:
    print(still_held(), flush=True)
    input()
    print(still_held(), flush=True)
"""


@pytest.fixture(autouse=True)
def no_flock(request, monkeypatch):
    def flock(*_):
        number = getattr(request, "param", errno.ENOLCK)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locking, "LEASE_SECONDS", LEASE_SECONDS)


@pytest.fixture
def holder(tmp_path):
    command = [sys.executable, "-c", ON_ANOTHER_NODE, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "True\n"
        yield process
        process.kill()


@pytest.mark.parametrize("no_flock", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP], indirect=True)
def test_a_folder_can_be_claimed_and_written_again_and_again(tmp_path):
    for count in range(2):
        with (folder := RunFolder(tmp_path)).claim():
            folder.write_checkpoint({"config": {}, "progress": None, "history": []})
            write_unreadable(tmp_path, {("train", "ant", count)}, keep_earlier=True)
    assert len(read_unreadable(tmp_path)) == 2 and not list(tmp_path.glob("*.lease"))


def test_a_second_process_is_refused_until_the_first_is_killed(tmp_path, holder):
    with pytest.raises(UserError, match="Another process is training"), RunFolder(tmp_path).claim():
        pass
    holder.kill()
    with (folder := RunFolder(tmp_path)).claim():
        folder.write_results({})
    assert (tmp_path / "results.json").exists()


def test_a_paused_process_learns_that_it_has_lost_the_folder(tmp_path, holder):
    holder.send_signal(signal.SIGSTOP)
    with (folder := RunFolder(tmp_path)).claim():
        holder.send_signal(signal.SIGCONT)
        assert holder.communicate("\n")[0] == "False\n"
        folder.write_results({})  # its leaving has not freed the folder for a third


def test_a_process_that_has_lost_the_folder_writes_nothing_more(tmp_path):
    with (first := RunFolder(tmp_path)).claim():
        (tmp_path / ".lock.lease").unlink()
        with RunFolder(tmp_path).claim():
            for write in (first.write_results, first.write_checkpoint, first.write_task):
                with pytest.raises(UserError, match="took over"):
                    write({"progress": None, "history": []})
    assert not list(tmp_path.rglob("*.pt")) and not (tmp_path / "results.json").exists()
