"""Every writer, stopped at each of its file operations and raced against itself."""

import errno
import os

import pytest

from tests.interruptions import Checker, Writer
from tests.writers import WRITERS

FAULTS = ["ctrl_c", "full_disk", "kill", "race"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", WRITERS)
def test_the_old_output_or_the_new(name, fault, tmp_path):
    getattr(Checker(WRITERS[name], tmp_path), f"check_{fault}")()


def test_a_race_on_a_file_system_without_locks(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr("fcntl.flock", no_locks)
    Checker(WRITERS["builder"], tmp_path).check_race()


@pytest.mark.parametrize("fault", FAULTS[:3])
def test_the_checker_catches_a_writer_that_renames_one_file_after_the_other(fault, tmp_path):
    def careless(inputs, output, version):
        for name in ["a.bin", "a.manifest", "a.origins", "a.idx"]:
            (output / ".draft").write_bytes(bytes([version]))
            os.replace(output / ".draft", output / name)

    with pytest.raises(AssertionError, match=r"neither version is whole|both versions"):
        getattr(Checker(Writer(careless), tmp_path), f"check_{fault}")()
