import pkgutil
import sys

import pytest

from indexed.compat import core, legacy
from indexed.compat.imports import REPLACED
from tests.commands import run

HIDE_MEGATRON = """
import importlib.machinery as machinery
plain = machinery.PathFinder.find_spec
machinery.PathFinder.find_spec = lambda name, *rest: None if name == "megatron" else plain(name, *rest)
"""

SCRIPT = """
import multiprocessing, sys
import neighbour
from megatron.data import helpers, vision

def report(_):
    return helpers.__name__, vision.ORIGIN

if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(*pool.apply(report, [0]), *sys.argv[2:])
"""


@pytest.fixture
def host(tmp_path):
    """A checkout with one data module that we replace and one that we don't."""
    files = {
        "megatron/__init__.py": "",
        "megatron/data/__init__.py": "",
        "megatron/data/helpers.py": "",
        "megatron/data/vision.py": "ORIGIN = 'host'",
        "neighbour.py": "",
        "train.py": SCRIPT,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    return tmp_path


def test_every_replacement_exists():
    present = {f"{p.__name__}.{m.name}" for p in (core, legacy) for m in pkgutil.iter_modules(p.__path__)}
    assert set(REPLACED.values()) <= present


def test_both_generations_import_with_no_megatron():
    code = f"""{HIDE_MEGATRON}
import importlib, indexed.compat, indexed.compat.imports
indexed.compat.install()
indexed.compat.install()
import megatron.data
print(megatron.data.indexed_dataset.__name__, hasattr(megatron, "get_args"))
for theirs, ours in indexed.compat.imports.REPLACED.items():
    assert importlib.import_module(theirs) is importlib.import_module(ours)
"""
    result = run(sys.executable, "-c", code)
    assert result.stdout.split() == ["indexed.compat.legacy.indexed_dataset", "False"], result.stderr
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_an_unchanged_script_and_its_workers(host, start_method):
    result = run(
        sys.executable, "-m", "indexed.compat", host / "train.py", start_method, "--", "-m", "--help"
    )
    assert result.stdout.split() == ["indexed.compat.legacy.helpers", "host", "--", "-m", "--help"], (
        result.stderr
    )


def test_an_unchanged_module(host):
    result = run(sys.executable, "-m", "indexed.compat", "-m", "train", "spawn", cwd=host)
    assert result.stdout.split() == ["indexed.compat.legacy.helpers", "host"], result.stderr


def test_installing_too_late_is_refused(host):
    result = run(
        sys.executable, "-c", "import megatron.data.helpers, indexed.compat as c; c.install()", cwd=host
    )
    assert "megatron.data.helpers was imported before" in result.stderr
