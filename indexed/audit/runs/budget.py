"""What a run draws from each dataset, worked out from the lengths alone. Nothing is written."""

import math
from typing import NamedTuple

import numpy as np

from indexed.audit.runs.training_run import Split, TrainingRun
from indexed.errors import OptionError
from indexed.order.blend import exhaustive_indices, normalized, weighted_indices
from indexed.order.gpt import count_tokens, plan_epochs
from indexed.order.packing import PackingCounts
from indexed.order.split_plan import Part
from indexed.samples.data import Data
from indexed.samples.packed import pack_documents

# Samples times the root of the number of datasets. Interleaving this much takes under a second.
_INTERLEAVED_AT_MOST = 30_000_000


class DatasetBudget(NamedTuple):
    dataset: str
    documents: int
    tokens: int
    samples_per_epoch: int
    steps_per_epoch: int | None  # Of this run, until it has drawn one epoch. None if it draws nothing.
    requested_share: float
    real_share: float
    samples: int
    epochs: float
    shortfall: int  # How many samples the blend's index needs beyond those that Megatron prepares.
    packing: PackingCounts | None


class SplitBudget(NamedTuple):
    name: str
    requested_samples: int | None
    length: int
    samples: int  # Those that the run reads.
    steps: int
    exact: bool  # Whether the datasets' samples were counted, or derived from their shares.
    datasets: list[DatasetBudget]


class _Supply(NamedTuple):
    tokens: int
    per_epoch: int
    length: int
    packing: PackingCounts | None = None


def _supply(run: TrainingRun, split: Split, data: Data, part: Part, label: str) -> _Supply:
    options, documents = run.order_options(split.plan.name), part.documents
    if not documents:
        return _Supply(0, 0, 0)
    if run.packed:
        arrays = pack_documents(data, documents, {**options, "num_samples": None})
        counts = PackingCounts(*arrays["counts"].tolist())
        epochs = max(1, -(-(part.num_samples or 0) // counts.windows))
        return _Supply(counts.tokens + counts.lost_tokens, counts.windows, epochs * counts.windows, counts)
    tokens = count_tokens(data.sequence_lengths, documents)
    if split.requested != 0 and tokens <= (run.seq_length if part.num_samples is None else 0):
        raise OptionError(
            f"the {split.plan.name} split of {label} holds {tokens:,} tokens, too few for a sample: "
            "raise its share in --split, or lower --seq-length"
        )
    if not tokens:
        return _Supply(0, 0, 0)
    planned = plan_epochs(tokens, run.seq_length, part.num_samples, exact_epochs=options["exact_epochs"])
    return _Supply(tokens, planned.samples_per_epoch, planned.samples)


def _draws(
    split: Split, lengths: list[int], shares: list[float], length: int, read: int, in_order: bool
) -> tuple[list[int], list[int], bool]:
    """Each dataset's samples among those `read` and in the whole blend, and whether the first are exact."""
    if len(shares) == 1 or not length:
        return [read] * len(shares), [length] * len(shares), True
    estimate = [round(read * share) for share in shares]
    if length * math.sqrt(len(shares)) > _INTERLEAVED_AT_MOST:
        return estimate, [math.floor(length * share) for share in shares], False
    weights = split.plan.weights
    blend = weighted_indices(normalized(weights), length) if weights else exhaustive_indices(lengths, length)
    counted = np.bincount(blend.dataset_index[:read], minlength=len(shares)).tolist()
    return counted if in_order else estimate, blend.demand.tolist(), in_order


def _document_count(run: TrainingRun, data: Data, chosen: range) -> int:
    if run.packed or not chosen or len(data.document_indices) - 1 == len(data):
        return len(chosen)
    first, last = data.document_indices.searchsorted([chosen[0], chosen[-1]], "right").tolist()
    return last - first + 1


def split_budget(run: TrainingRun, split: Split) -> SplitBudget:
    plan, sources, is_train = split.plan, split.sources, split.plan.name == "train"
    entries = list(zip(sources.data, plan.parts, sources.labels, strict=True))
    supplies = [_supply(run, split, *entry) for entry in entries]
    lengths = [supply.length for supply in supplies]
    shares = plan.weights or [each / max(sum(lengths), 1) for each in lengths]
    length = sum(lengths)
    if plan.blended and plan.size is not None:
        length = plan.size if plan.weights else min(plan.size, length)

    def whole_steps(samples: int) -> int:
        return run.schedule.whole_steps(samples) if is_train else samples // run.eval_batch_size

    wanted = length if split.requested is None else split.requested
    steps = run.steps if is_train and run.steps is not None else whole_steps(wanted)
    if is_train:
        wanted = run.schedule.consumed(steps)
    if wanted > length and not run.cyclic:
        steps = whole_steps(length)
        wanted = run.schedule.consumed(steps) if is_train else steps * run.eval_batch_size
    in_order = not run.cyclic or wanted == length
    drawn, demand, exact = _draws(split, lengths, shares, length, wanted, in_order)

    def dataset_budget(at: int) -> DatasetBudget:
        (data, part, label), supply = entries[at], supplies[at]
        # Windows run on from one epoch into the next, so only tokens measure a dataset of under a window.
        used = drawn[at] / max(supply.per_epoch, 1)
        epochs = used if run.packed else drawn[at] * run.seq_length / max(supply.tokens, 1)
        until_used = min(round(supply.per_epoch / shares[at]), 2**62) if drawn[at] and shares[at] else None
        return DatasetBudget(
            label,
            _document_count(run, data, part.documents),
            supply.tokens,
            supply.per_epoch,
            None if until_used is None else whole_steps(until_used),
            shares[at],
            drawn[at] / max(wanted, 1),
            drawn[at],
            epochs,
            max(0, demand[at] - supply.length),
            supply.packing,
        )

    datasets = list(map(dataset_budget, range(len(entries))))
    return SplitBudget(plan.name, split.requested, length, wanted, steps, exact, datasets)
