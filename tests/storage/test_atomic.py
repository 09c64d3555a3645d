import os

import pytest

from indexed.storage.atomic import atomic_write


def test_a_file_appears_only_when_complete(tmp_path):
    final = tmp_path / "new" / ("a" * 255)
    with atomic_write(final) as file:
        file.write(b"whole")
        assert not final.exists()
    assert final.read_bytes() == b"whole"
    assert os.listdir(final.parent) == [final.name]


def test_a_failed_write_leaves_what_was_there(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "a") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_permissions_are_those_of_any_new_file(tmp_path):
    (tmp_path / "plain").touch()
    with atomic_write(tmp_path / "a"):
        pass
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "plain").stat().st_mode
