import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from indexed.errors import MissingDependencyError, OptionError, WorkerError
from indexed.executors import ray_connection
from indexed.executors.choice import choose_executor
from indexed.format.manifest import Block
from indexed.pipeline.worker import UnitFileSink
from tests.commands import ROOT, run
from tests.loopback import isolated


def test_on_real_clusters(tmp_path):
    cases = Path(__file__).with_name("ray_cases.py")
    command = isolated(sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "cases", cases)
    result = run(*command, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_options_that_cannot_work(monkeypatch):
    with pytest.raises(OptionError, match="needs `executor='ray'`"):
        choose_executor(ray_address="auto")
    with pytest.raises(OptionError, match="local or ray"):
        choose_executor("slurm")
    with pytest.raises(OptionError, match="at least 1"):
        choose_executor("ray", workers=0)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MissingDependencyError, match="pip install ray"):
        choose_executor("ray")


def test_parts_are_joined_in_order_and_checked(tmp_path):
    outputs = [tmp_path / "a", tmp_path / "b"]
    for path in outputs:
        path.write_bytes(b"old")
    sink = UnitFileSink(tmp_path, list(map(str, outputs)), [3, 1])

    def put(*tokens):
        report = SimpleNamespace(columns=[SimpleNamespace(block=Block.of(data)) for data in tokens])
        return sink.put(report, list(map(memoryview, tokens)))

    second, abandoned, first = put(b"3", b""), put(b"12", b"xyz"), put(b"12", b"xyz")
    (tmp_path / abandoned[1]).write_bytes(b"12x?z")
    sink.collect(first)
    sink.collect(second)
    assert [path.read_bytes() for path in outputs] == [b"old123", b"oxyz"]
    with pytest.raises(WorkerError, match="differs from what its node wrote"):
        sink.collect(abandoned)
    with pytest.raises(WorkerError, match="must share that folder"):
        sink.collect(first)


@pytest.mark.parametrize(
    ("given", "variable", "joined"),
    [
        (None, "head:1", "head:1"),
        ("own:2", "head:1", "own:2"),
        ("local", "head:1", "local"),
        (None, "", "local"),
    ],
)
def test_the_address_of_a_submitted_job_is_used(monkeypatch, given, variable, joined):
    calls = []
    ray = SimpleNamespace(is_initialized=lambda: False, init=lambda address, **_: calls.append(address))
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(ray_connection, "_try_address", lambda *_: None)
    monkeypatch.setenv("RAY_ADDRESS", variable)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    ray_connection.connect(given, 1)
    assert calls == [joined]
