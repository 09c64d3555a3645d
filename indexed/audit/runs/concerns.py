"""What a run's owner would want to know about its budget before starting it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from indexed.audit.companions import companions
from indexed.audit.runs.budget import SplitBudget
from indexed.audit.runs.training_run import Blend, Split, TrainingRun
from indexed.samples.data import Data, recorded_tokenizer, shards_of
from indexed.storage.places import resolved
from indexed.tokenizer_identity import MadeWith, tokenizer_mismatch

HEAVY_REPETITION_EPOCHS = 4
_NAMED_AT_MOST = 3


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMED_AT_MOST
    return ", ".join(names[:_NAMED_AT_MOST]) + (f" and {more:,} more" if more > 0 else "")


def _files(data: Data) -> tuple[str, ...]:
    """The same for any spelling of a path."""
    return tuple(resolved(shard.index.idx.path) for shard in shards_of(data))


def _repetition(split: Split, train: SplitBudget) -> Iterator[str]:
    epochs: defaultdict[str, float] = defaultdict(float)
    listings, first_names = Counter[str](), dict[tuple[str, ...], str]()
    for data, dataset in zip(split.sources.data, train.datasets, strict=True):
        name = first_names.setdefault(_files(data), dataset.dataset)
        epochs[name] += dataset.epochs
        listings[name] += 1
    ranked = sorted(epochs.items(), key=lambda entry: -entry[1])
    if heavy := [f"{name} ({count:,.1f})" for name, count in ranked if count > HEAVY_REPETITION_EPOCHS]:
        yield f"training reads more than {HEAVY_REPETITION_EPOCHS} epochs of {_listed(heavy)}"
    if twice := [name for name, count in listings.items() if count > 1]:
        yield (
            f"the train blend has more than one entry for {_listed(twice)}. The entries share a seed, "
            "so they may serve the very same samples: list it once, with the sum of the weights"
        )


def _supply(run: TrainingRun, budget: SplitBudget) -> Iterator[str]:
    name, datasets = budget.name, budget.datasets
    if unused := [dataset.dataset for dataset in datasets if dataset.tokens and not dataset.samples]:
        yield f"the run reads nothing of the {name} split of {_listed(unused)}"
    if not (run.legacy or run.packed) and (
        short := [dataset.dataset for dataset in datasets if dataset.shortfall]
    ):
        yield (
            f"the {name} blend draws more samples from {_listed(short)} than megatron-core prepares, which "
            "stops it: raise --mid-level-dataset-surplus. build_splits makes up the difference itself"
        )
    steps = run.steps if name == "train" else (budget.requested_samples or 0) // run.eval_batch_size
    if budget.steps < (steps or 0):
        yield (
            f"the {name} split has {budget.length:,} samples, so it runs out after {budget.steps:,} of its "
            f"{steps:,} steps: shorten the run, weight the datasets, or use --dataloader-type cyclic"
        )


def _tokenizers(splits: Sequence[Split]) -> Iterator[str]:
    opened = {
        label: data
        for _, sources, _ in splits
        for label, data in zip(sources.labels, sources.data, strict=True)
    }
    if mismatch := tokenizer_mismatch(
        MadeWith(label, recorded_tokenizer(data)) for label, data in opened.items()
    ):
        yield mismatch


def _ignored_masks(split: Split) -> Iterator[str]:
    listed = zip(split.sources.labels, split.sources.data, strict=True)
    if masked := [label for label, data in listed if companions(shards_of(data)[0].index)[1] is not None]:
        yield f"GPT samples ignore the loss mask of {_listed(masked)}: PackedDataset (--packed) uses it"


def _leaks(splits: Sequence[Split]) -> Iterator[str]:
    trained = {path for data in splits[0].sources.data for path in _files(data)}
    for plan, sources, requested in splits[1:]:
        listed = zip(sources.labels, sources.data, strict=True)
        if requested != 0 and (both := [label for label, data in listed if trained & set(_files(data))]):
            yield f"the {plan.name} split uses training data: {_listed(both)}"


def concerns(run: TrainingRun, splits: Sequence[Split], budgets: Sequence[SplitBudget]) -> list[str]:
    return [
        *_repetition(splits[0], budgets[0]),
        *(message for budget in budgets for message in _supply(run, budget)),
        *_tokenizers(splits),
        *(() if run.packed else _ignored_masks(splits[0])),
        *(() if isinstance(run.data, Blend) else _leaks(splits)),
    ]
