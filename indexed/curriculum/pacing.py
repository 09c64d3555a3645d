"""How the difficulty grows with the training step."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any

from indexed.errors import OptionError
from indexed.samples.base import whole_number


def required(config: Mapping[str, Any], key: str) -> Any:
    if not isinstance(config, Mapping) or key not in config:
        raise OptionError(f"{key!r} is missing")
    return config[key]


def _by_root(low: int, high: int, schedule: Mapping[str, Any], degree: float) -> Callable[[int], int]:
    steps, unit = (
        whole_number(key, required(schedule, key), at_least=1)
        for key in ("total_curriculum_step", "difficulty_step")
    )
    if not degree > 0:
        raise OptionError(f"root_degree must be above 0, not {degree}")

    def difficulty(step: int) -> int:
        exact = math.floor((step / steps) ** (1 / degree) * (high - low) + low)
        return min(high, max(exact - exact % unit, low + -low % unit))

    return difficulty


def _by_table(schedule: Mapping[str, Any]) -> Callable[[int], int]:
    levels, last_steps = list(required(schedule, "difficulty")), list(required(schedule, "max_step"))
    if len(levels) != len(last_steps) + 1 or last_steps != sorted(last_steps):
        raise OptionError("max_step must ascend, and have one entry less than difficulty")
    return lambda step: levels[bisect_left(last_steps, step)]


class Pacing:
    """The difficulty at each global batch, counted from 1. Once it reaches the maximum, it stays."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        low, self.high = required(config, "min_difficulty"), required(config, "max_difficulty")
        kind, schedule = required(config, "schedule_type"), required(config, "schedule_config")
        if kind in ("fixed_linear", "fixed_root"):
            degree = required(schedule, "root_degree") if kind == "fixed_root" else 1
            self._rule = _by_root(low, self.high, schedule, degree)
        elif kind == "fixed_discrete":
            self._rule = _by_table(schedule)
        elif kind == "custom" and callable(schedule):
            self._rule = schedule
        else:
            raise OptionError(
                f"schedule_type {kind!r} must be fixed_linear, fixed_root or fixed_discrete, "
                "or custom with a function of the step as its schedule_config"
            )
        self._levels = [low]

    def __call__(self, step: int) -> int:
        while len(self._levels) <= step and self._levels[-1] < self.high:
            self._levels.append(self._rule(len(self._levels)))
        return self._levels[min(step, len(self._levels) - 1)]
