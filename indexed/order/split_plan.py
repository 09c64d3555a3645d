"""What each split is made of, decided from counts alone, before any dataset is built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from indexed.errors import OptionError
from indexed.order.blend import SURPLUS, Numbers, blend_sizes
from indexed.order.split import SPLIT_NAMES, split_fractions, split_ranges

Child = TypeVar("Child")
Blended = TypeVar("Blended")


class Sizing(NamedTuple):
    """The `num_samples` of each dataset of a split, and the arguments of their blend."""

    requests: Sequence[int | None]
    weights: list[float] | None
    size: int | None


@dataclass(frozen=True)
class Part:
    """One dataset's contribution: the `documents` and `num_samples` to build it with."""

    documents: range
    num_samples: int | None


@dataclass(frozen=True)
class SplitPlan:
    """One part for each dataset. Unless `blended`, there is only one, and it is the split itself.

    `weights` and `size` are the arguments of the blend. Without weights it is exhaustive, and
    `size` is only an upper limit.
    """

    name: str
    parts: list[Part]
    blended: bool
    weights: list[float] | None
    size: int | None

    def assemble(
        self, build_part: Callable[[int, Part], Child], build_blend: Callable[[list[Child]], Blended]
    ) -> Child | Blended:
        """The split's dataset. `build_part` gets each dataset's number and its part."""
        children = [build_part(number, part) for number, part in enumerate(self.parts)]
        return build_blend(children) if self.blended else children[0]

    def check_not_empty(self, labels: Sequence[str]) -> None:
        for part, label in zip(self.parts, labels, strict=True):
            if not part.documents:
                raise OptionError(
                    f"the {self.name} split of {label} is empty, as the dataset is too small for its share "
                    f"to round to one document: raise the share in split, give {self.name} data of its "
                    f"own, or ask for 0 {self.name} samples"
                )


def plan_shared_splits(
    counts: Sequence[int],
    weights: Numbers | None,
    split: str,
    num_samples: Sequence[int | None],
    *,
    legacy: bool = False,
    surplus: float = SURPLUS,
) -> list[SplitPlan | None]:
    """Train, valid and test, each cut from every dataset. None where Megatron builds nothing."""
    fractions = split_fractions(split, legacy=legacy)
    cuts = [split_ranges(fractions, count, legacy=legacy) for count in counts]
    plans: list[SplitPlan | None] = []
    for name, wanted, ranges in zip(SPLIT_NAMES, num_samples, zip(*cuts, strict=True), strict=True):
        if all(documents is None for documents in ranges):
            plans.append(None)
        else:
            filled = [documents or range(0) for documents in ranges]
            plans.append(plan_split(name, filled, weights, wanted, legacy=legacy, surplus=surplus))
    return plans


def plan_own_split(
    name: str,
    counts: Sequence[int],
    weights: Numbers | None,
    num_samples: int | None,
    *,
    legacy: bool = False,
    surplus: float = SURPLUS,
) -> SplitPlan:
    """A split that has whole datasets to itself. Only here does megatron-core drop a lone weight."""
    if len(counts) == 1 and not legacy:
        weights = None
    ranges = [range(count) for count in counts]
    return plan_split(name, ranges, weights, num_samples, legacy=legacy, surplus=surplus)


def plan_split(
    name: str,
    ranges: Sequence[range],
    weights: Numbers | None,
    num_samples: int | None,
    *,
    legacy: bool = False,
    surplus: float = SURPLUS,
) -> SplitPlan:
    """A split that has these documents of each dataset."""
    sizing = size_split(name, len(ranges), weights, num_samples, legacy=legacy, surplus=surplus)
    parts = [Part(*pair) for pair in zip(ranges, sizing.requests, strict=True)]
    return SplitPlan(name, parts, weights is not None or len(parts) > 1, sizing.weights, sizing.size)


def size_split(
    name: str,
    datasets: int,
    weights: Numbers | None,
    num_samples: int | None,
    *,
    legacy: bool = False,
    surplus: float = SURPLUS,
) -> Sizing:
    """The part of a plan that is known before any dataset is opened."""
    if weights is None:
        return Sizing([None] * datasets if datasets > 1 else [num_samples], None, num_samples)
    if num_samples is None:
        raise OptionError(
            f"the {name} split is a blend by weights, which has no length of its own: "
            "give it a number in `num_samples`, or list the datasets without weights"
        )
    sizes = blend_sizes(weights, num_samples, legacy=legacy, surplus=surplus)
    return Sizing(sizes.requests, sizes.weights, sizes.size)
