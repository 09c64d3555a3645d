"""Kill every writer at random moments, with real processes and real signals. It is too slow for CI.

python -m tests.soak [KILLS] [SEED]
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from indexed.storage.atomic import PLAN
from tests.interruptions import NEW, Checker
from tests.writers import WRITERS


def dawdle(operation):
    """Renames are where a writer is at risk, so more of the kills should land between them."""
    time.sleep(0.002 if operation in ("replace", "rename") else 0.0001)


def duration(checker):
    checker.restore("old")
    started = time.perf_counter()
    os.waitpid(checker.start(NEW, dawdle), 0)
    return time.perf_counter() - started


def killed_run(checker, delay):
    """False if the run ended before the signal came."""
    process = checker.start(NEW, dawdle)
    time.sleep(delay)
    os.kill(process, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    assert status in (0, -signal.SIGKILL), f"a run failed by itself, with status {status}"
    return status != 0


def soak(kills, seed, folder):
    rng, counts = random.Random(seed), Counter()
    checkers = {name: Checker(writer, folder / str(n)) for n, (name, writer) in enumerate(WRITERS.items())}
    durations = {name: duration(checker) for name, checker in checkers.items()}
    while counts["kills"] < kills:
        name = rng.choice(list(checkers))
        checker, when = checkers[name], f"{name}, after kill {counts['kills']}"
        checker.restore("old")
        # Often the run that recovers is killed too.
        for _ in range(rng.choice([1, 1, 2, 3])):
            if counts["kills"] < kills and killed_run(checker, rng.random() * durations[name]):
                counts["kills"] += 1
                counts["inside a commit"] += any(checker.output.rglob(PLAN))
            checker.assert_no_mixture(when)
        checker.assert_next_run_restores(when)
        checker.assert_rerun_succeeds(when)
    return counts


def main(kills=1000, seed=0):
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        os.environ["INDEXED_CACHE_DIR"] = f"{folder}/cache"
        with redirect_stdout(log), redirect_stderr(log):
            counts = soak(kills, seed, Path(folder))
    print(f"{len(WRITERS)} writers, {counts['kills']} kills, {counts['inside a commit']} inside a commit")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
