import os
import signal
import sys
import time

import psutil
import pytest

from indexed.errors import InputError, OptionError, WorkerError
from indexed.executors.base import Paused
from indexed.executors.cpus import usable_cpus, worker_count
from indexed.executors.inline import InlineExecutor
from indexed.executors.local import LocalExecutor
from indexed.executors.threads import ThreadExecutor
from tests.commands import wait_until


def task_of(function):
    class Task:
        def start(self):
            return function

    return Task()


@pytest.fixture
def executor(monkeypatch):
    monkeypatch.setattr("indexed.executors.cpus.usable_cpus", lambda: 3)
    before = set(psutil.Process().children())
    with LocalExecutor(3) as pool:
        yield pool
    assert set(psutil.Process().children()) <= before


def test_results_and_questions_come_in_order_however_long_units_take(executor):
    def run(unit):
        time.sleep(0.02 * (unit % 7 == 0))
        return Paused(unit, lambda answer: (unit, answer))

    asked = []

    def answer(question):
        asked.append(question)
        return -question

    assert list(executor.map(task_of(run), range(60), answer=answer)) == [(n, -n) for n in range(60)]
    assert asked == list(range(60))
    assert list(executor.map(task_of(lambda unit: unit * 2), [b"x" * 10**7])) == [b"x" * 2 * 10**7]


def test_workers_that_were_started_early_take_the_task(executor):
    before = set(psutil.Process().children())
    executor.prepare(5, "colorsys")
    started = {child.pid for child in set(psutil.Process().children()) - before}
    assert len(started) == 3
    task = task_of(lambda _: (os.getpid(), "colorsys" in sys.modules))
    assert set(executor.map(task, range(20))) <= {(pid, True) for pid in started}


def test_a_slow_reader_stops_the_planning(executor):
    planned = []
    results = executor.map(task_of(abs), (planned.append(n) or n for n in range(10**6)))
    assert next(results) == 0
    time.sleep(0.2)
    assert len(planned) <= 13


@pytest.mark.parametrize("in_worker", [True, False])
def test_an_error_comes_after_all_earlier_results(executor, in_worker):
    def checked(unit):
        if unit >= 5:
            raise InputError(f"unit {unit}")
        return unit

    results = (
        executor.map(task_of(checked), range(20))
        if in_worker
        else executor.map(task_of(abs), map(checked, range(20)))
    )
    assert [next(results) for _ in range(5)] == list(range(5))
    with pytest.raises(InputError, match="unit 5"):
        next(results)


@pytest.mark.parametrize("threads", [False, True])
def test_unordered_results_pass_a_slow_unit(executor, threads, tmp_path):
    def run(unit):
        while unit == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return -unit

    results = (ThreadExecutor(3) if threads else executor).map_unordered(task_of(run), range(40))
    passed = [next(results) for _ in range(39)]
    (tmp_path / "go").touch()
    assert sorted(passed) == [(n, -n, None) for n in range(1, 40)]
    assert list(results) == [(0, 0, None)]


def test_an_unordered_error_comes_at_once_and_closing_stops_the_rest(executor):
    def run(unit):
        if unit == 1:
            raise InputError("unit 1")
        time.sleep(1000)

    before = set(psutil.Process().children())
    outcomes = executor.map_unordered(task_of(run), range(2))
    number, _, error = next(outcomes)
    assert (number, type(error), str(error)) == (1, InputError, "unit 1")
    outcomes.close()
    assert set(psutil.Process().children()) <= before


def test_in_a_pool_a_death_fails_one_unit(executor):
    def run(unit):
        return os.kill(os.getpid(), signal.SIGKILL) if unit == 1 else unit

    outcomes = []
    with executor.pool(task_of(run)) as pool:
        for number in range(3):
            pool.submit(number, number)
            outcomes.append(wait_until(lambda: pool.wait(0.1)))
    assert [outcome.result for outcome in outcomes] == [0, None, 2]
    assert isinstance(outcomes[1].error, WorkerError) and "was killed" in str(outcomes[1].error)
    assert list(executor.map(task_of(abs), [-1])) == [1]


def test_inline_units_can_pause():
    task = task_of(lambda unit: Paused(unit, lambda answer: (unit, answer)))
    assert list(InlineExecutor().map(task, range(3), answer=str)) == [(0, "0"), (1, "1"), (2, "2")]
    assert list(InlineExecutor().map_unordered(task_of(abs), [-5, -6])) == [(0, 5, None), (1, 6, None)]


def test_a_bug_keeps_its_traceback(executor):
    with pytest.raises(WorkerError, match=r"(?s)Traceback.*lambda.*ZeroDivisionError"):
        list(executor.map(task_of(lambda unit: 1 / unit), [0]))


def test_a_killed_worker_ends_the_run_although_others_are_busy(executor):
    def run(unit):
        os.kill(os.getpid(), signal.SIGKILL) if unit == 1 else time.sleep(1000)

    with pytest.raises(WorkerError, match="was killed"):
        list(executor.map(task_of(run), range(3)))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_usable_cpus_follow_the_containers_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    for name, content in {**files, "own": "0::/job/step\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert usable_cpus(tmp_path, tmp_path / "own") == expected


def test_no_workers_is_refused():
    with pytest.raises(OptionError, match="`workers`"):
        worker_count(0)
