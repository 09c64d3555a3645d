"""The global batch size at each step of a run. Steps count from 1, as in Megatron's log."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from indexed.errors import OptionError

_MULTIPLES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


class Stage(NamedTuple):
    """From the step after `steps`, when `consumed` samples are done, batches have `size` samples."""

    steps: int
    consumed: int
    size: int


class BatchSchedule:
    """`changes` are rising pairs of consumed samples and the batch size from then on. The first is at 0."""

    def __init__(self, changes: Iterable[tuple[int, int]]) -> None:
        self.stages: list[Stage] = []
        for threshold, size in changes:
            steps, consumed, before = self.stages[-1] if self.stages else (0, 0, size)
            more = max(0, -((consumed - threshold) // before))
            if self.stages and not more:
                self.stages.pop()  # A single step has crossed both thresholds.
            self.stages.append(Stage(steps + more, consumed + more * before, size))

    def consumed(self, steps: int) -> int:
        """The samples in the first `steps` steps."""
        stage = next(stage for stage in reversed(self.stages) if stage.steps <= steps)
        return stage.consumed + (steps - stage.steps) * stage.size

    def steps_of(self, positions: np.ndarray) -> np.ndarray:
        """The step that trains on each sample, given by how many come before it."""
        stages = np.array(self.stages, np.int64)
        steps, consumed, size = stages[stages[:, 1].searchsorted(positions, "right") - 1].T
        return steps + (positions - consumed) // size + 1

    def whole_steps(self, samples: int) -> int:
        """How many steps `samples` are enough for."""
        return int(self.steps_of(np.array([samples]))[0]) - 1


def ramp_schedule(start: int, increment: int, ramp_samples: int, final: int) -> BatchSchedule:
    """`--rampup-batch-size`."""
    if min(start, increment, ramp_samples) < 1 or start > final or (final - start) % increment:
        raise OptionError(
            f"--rampup-batch-size {start} {increment} {ramp_samples} needs numbers above 0, and whole "
            f"increments that lead from its start up to --global-batch-size {final}"
        )
    rises = (final - start) // increment
    changes = [(0, start)]
    for rise in range(1, rises + 1):
        # Megatron divides in floating point, which can move a threshold by one sample.
        spell = ramp_samples / rises
        near = math.ceil(rise * spell)
        threshold = next(at for at in (near - 1, near, near + 1) if at / spell >= rise)
        changes.append((min(threshold, ramp_samples + 1), start + rise * increment))
    return BatchSchedule(changes)


def ramp_steps(schedule: BatchSchedule, samples: int, ramp_samples: int, *, legacy: bool) -> int:
    """The steps that Megatron makes of `--train-samples`. It completes a step of the ramp that has begun."""
    during = schedule.whole_steps(ramp_samples if legacy else min(ramp_samples, samples)) + 1
    after = (samples - schedule.consumed(during)) // schedule.stages[-1].size
    return during + (after if legacy else max(after, 0))


def _amount(word: str) -> int:
    number, multiple = re.findall(r"^(.*?)([KMBT]?)$", word.upper())[0]
    return int(float(number) * _MULTIPLES[multiple])


def stepped_schedule(text: str, seq_length: int) -> BatchSchedule:
    """`--step-batch-size-schedule`, whose thresholds are in tokens."""
    try:
        pairs = [entry.split(":") for entry in text.replace(",", " ").split()]
        changes = sorted((_amount(tokens) // seq_length, _amount(size)) for tokens, size in pairs)
    except (ValueError, OverflowError):
        changes = []
    if (
        not changes
        or changes[0][0] != 0
        or len(dict(changes)) < len(changes)
        or not all(at < 2**53 and 0 < size < 2**31 for at, size in changes)
    ):
        raise OptionError(
            "--step-batch-size-schedule takes TOKENS:SIZE pairs that start at 0 and lie at least a sample "
            f"apart, such as '0:768 250B:1536', not {text!r}"
        )
    return BatchSchedule(changes)
