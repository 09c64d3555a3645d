import pytest

from indexed.storage.cache import content_key, remembered, user_cache_dir


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INDEXED_CACHE_DIR", str(tmp_path / "cache"))


def test_a_key_follows_content_and_not_order():
    assert content_key({"a": 1, "b": 2}) == content_key({"b": 2, "a": 1}) != content_key({"a": 2, "b": 1})


def test_a_value_is_computed_once_and_looks_the_same_both_times():
    assert remembered("kind", "a", lambda: (1, 2)) == remembered("kind", "a", lambda: 3) == [1, 2]
    assert remembered("kind", "b", lambda: 3) == 3


def test_a_damaged_entry_is_computed_again():
    remembered("kind", "a", lambda: 1)
    next(user_cache_dir().glob("kind/*")).write_bytes(b"\xff{")
    assert remembered("kind", "a", lambda: 2) == 2


def test_an_unusable_folder_only_costs_time():
    user_cache_dir().write_text("a file")
    assert [remembered("kind", "a", lambda value=value: value) for value in (1, 2)] == [1, 2]


def test_the_default_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("INDEXED_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert user_cache_dir() == tmp_path / "indexed"
