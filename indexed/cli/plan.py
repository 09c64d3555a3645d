"""`indexed plan`."""

import argparse
from collections.abc import Sequence

from indexed.audit.runs.plan import DatasetBudget, SplitBudget, plan_warnings, split_budget
from indexed.audit.runs.training_run import TrainingRun, build_cache
from indexed.audit.wording import counted
from indexed.cli.run_flags import RUN_ALIASES, add_run_flags, run_from_flags
from indexed.cli.spelling import respelled
from indexed.cli.terminal import as_json, say, say_json, tell

_HEADINGS = ("documents", "tokens", "samples/epoch", "steps/epoch", "asked", "real", "samples", "epochs")
_PACKING_HEADINGS = ("padding", "long documents", "lost tokens")

FLAG_ALIASES = RUN_ALIASES


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--build-cache", action="store_true", help="build the indices that training will need"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    add_run_flags(parser)


def _share(value: float) -> str:
    return f"{value:.2%}" if value >= 0.001 or not value else f"{100 * value:.2g}%"


def _cells(dataset: DatasetBudget, training: TrainingRun) -> list[str]:
    counts = dataset.documents, dataset.tokens, dataset.samples_per_epoch, dataset.steps_per_epoch
    cells = ["-" if count is None else f"{count:,}" for count in counts]
    cells += [_share(dataset.requested_share), _share(dataset.real_share), f"{dataset.samples:,}"]
    cells.append(f"{dataset.epochs:,.2f}" if dataset.epochs >= 0.1 else f"{dataset.epochs:.2g}")
    if packing := dataset.packing:
        padding = dataset.padding_share(training.seq_length)
        cells += [_share(padding), f"{packing.long_documents:,}", f"{packing.lost_tokens:,}"]
    elif training.packed:
        cells += ["-"] * len(_PACKING_HEADINGS)
    return [*cells, dataset.dataset]


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    """The last column holds paths, which may be of any length."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *numbers, name in rows:
        say("  ".join(["", *map(str.rjust, numbers, widths), name]))


def _print(budget: SplitBudget, training: TrainingRun) -> None:
    tokens = counted(budget.samples * training.seq_length, "token")
    heading = f"{budget.name}: {counted(budget.steps, 'step')}, {counted(budget.samples, 'sample')}, {tokens}"
    if training.packed:
        heading += " with padding"
    if not budget.exact:
        heading += " (each dataset's samples are estimated from its share)"
    say(heading)
    headings = [*_HEADINGS, *(_PACKING_HEADINGS if training.packed else ()), "dataset"]
    _print_table([headings, *(_cells(dataset, training) for dataset in budget.datasets)])


def run(args: argparse.Namespace) -> None:
    training = run_from_flags(args)
    splits = training.open_splits()
    budgets = [split_budget(training, split) for split in splits]
    warnings = plan_warnings(training, splits, budgets)
    if args.json:
        say_json({"splits": as_json(budgets), "warnings": list(map(respelled, warnings))})
    else:
        for number, budget in enumerate(budgets):
            if number:
                say()
            _print(budget, training)
    for message in warnings:
        tell(f"warning: {message}")
    if args.build_cache:
        for split in splits:
            tell(f"Preparing the indices of the {split.plan.name} split.")
            build_cache(training, split)
        tell("The indices are ready.")
