"""Reads a training run from its flags, as Megatron's training script does."""

import argparse
import codecs
import os
from pathlib import Path

import msgspec

from indexed.audit.runs.schedule import BatchSchedule, ramp_schedule, ramp_steps, stepped_schedule
from indexed.audit.runs.training_run import Blend, TrainingRun
from indexed.cli.data_flags import names_and_weights
from indexed.cli.run_flags import DEFAULT_SPLIT
from indexed.errors import OptionError
from indexed.order.blend import SURPLUS
from indexed.order.split import SPLIT_NAMES


def _saved(path: str) -> bytes:
    return Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)


def _blends_in(path: str) -> dict[str, list[str]]:
    try:
        stored = msgspec.json.decode(_saved(path), type=dict[str, str | list[str | float] | None])
    except msgspec.MsgspecError as error:
        raise OptionError(
            f"{path} must be JSON with data paths under train, valid and test: {error}"
        ) from None
    return {
        name: words.split() if isinstance(words, str) else list(map(str, words))
        for name in SPLIT_NAMES
        if (words := stored.get(name))
    }


def _data(args: argparse.Namespace) -> Blend | dict[str, Blend]:
    own = {name: words for name in SPLIT_NAMES if (words := getattr(args, f"{name}_data_path"))}
    if sum(map(bool, (args.data_path, args.data_args_path, own, args.per_split_data_args_path))) != 1:
        raise OptionError(
            "give the data in one way: --data-path, --data-args-path, --train-data-path with its "
            "siblings, or --per-split-data-args-path"
        )
    if args.data_path or args.data_args_path:
        words = args.data_path or os.fsdecode(_saved(args.data_args_path)).split()
        return Blend(*names_and_weights(words))
    if args.split is not None and args.generation == "core":
        raise OptionError("each split has data of its own, so there is nothing to cut: leave out --split")
    own = own or _blends_in(args.per_split_data_args_path)
    return {name: Blend(*names_and_weights(words)) for name, words in own.items()}


def _check_order_flags(args: argparse.Namespace) -> None:
    legacy, surplus = args.generation == "legacy", args.mid_level_dataset_surplus
    if args.long_documents and not args.packed:
        raise OptionError("--long-documents needs --packed")
    if args.packed and args.shuffle_each_epoch:
        raise OptionError("--packed always shuffles each epoch: leave out --shuffle-each-epoch")
    if legacy and (args.packed or args.shuffle_each_epoch or surplus != SURPLUS):
        raise OptionError(
            "--generation legacy has no --packed, --shuffle-each-epoch or --mid-level-dataset-surplus"
        )
    if args.train_data_exact_num_epochs and not legacy:
        raise OptionError("--train-data-exact-num-epochs needs --generation legacy")
    if not 0 <= surplus <= 1000:
        raise OptionError(f"--mid-level-dataset-surplus must be from 0 to 1,000, not {surplus}")
    if args.sampler_seed and args.dataloader_type != "cyclic":
        raise OptionError("--sampler-seed needs --dataloader-type cyclic")


def _global_batch_size(args: argparse.Namespace) -> int:
    if args.global_batch_size:
        return args.global_batch_size
    if args.micro_batch_size and args.data_parallel_size:
        return args.micro_batch_size * args.data_parallel_size
    instead = "" if args.step_batch_size_schedule else "--global-batch-size, or "
    raise OptionError(f"give {instead}--micro-batch-size and --data-parallel-size")


def _schedule(args: argparse.Namespace, batch_size: int) -> BatchSchedule:
    if args.train_iters and (args.rampup_batch_size or args.step_batch_size_schedule):
        raise OptionError("a batch size that changes needs --train-samples, not --train-iters")
    if args.step_batch_size_schedule:
        if args.global_batch_size or args.rampup_batch_size:
            raise OptionError(
                "--step-batch-size-schedule replaces --global-batch-size and --rampup-batch-size"
            )
        schedule = stepped_schedule(args.step_batch_size_schedule, args.seq_length)
    elif args.rampup_batch_size:
        start, increment, samples = args.rampup_batch_size
        schedule = ramp_schedule(start, increment, samples, batch_size)
    else:
        schedule = BatchSchedule([(0, batch_size)])
    unit = (args.micro_batch_size or 1) * (args.data_parallel_size or 1)
    for stage in schedule.stages:
        if stage.size % unit:
            raise OptionError(
                f"the batch of step {stage.steps + 1} has {stage.size} samples, which is no multiple of "
                f"--micro-batch-size x --data-parallel-size ({unit}): give the sizes that the run has there"
            )
    return schedule


def _steps(args: argparse.Namespace, schedule: BatchSchedule) -> int | None:
    if (samples := args.train_samples) is None:
        return args.train_iters
    if args.step_batch_size_schedule:
        steps = schedule.whole_steps(samples - 1) + 1
    elif args.rampup_batch_size:
        steps = ramp_steps(schedule, samples, args.rampup_batch_size[2], legacy=args.generation == "legacy")
    else:
        steps = schedule.whole_steps(samples)
    if steps < 1:
        raise OptionError(f"--train-samples {samples} is too few for one step")
    return steps


def _num_samples(
    args: argparse.Namespace, steps: int | None, batch: int, eval_batch: int
) -> list[int | None]:
    train = valid = test = None
    if steps is not None or not args.eval_iters:
        evaluations = (steps or 0) // args.eval_interval + 1 - args.start_eval_at_iter // args.eval_interval
        train, test = args.train_samples or (steps and steps * batch), args.eval_iters * eval_batch
        valid = None if args.full_validation else max(evaluations, 0) * test
    counts = [
        train,
        valid if args.valid_samples is None else args.valid_samples,
        test if args.test_samples is None else args.test_samples,
    ]
    if (largest := max(count or 0 for count in counts)) >= 2**48:
        raise OptionError(f"the run would have {largest:,} samples: check its length and batch size")
    return counts


def run_from_flags(args: argparse.Namespace) -> TrainingRun:
    _check_order_flags(args)
    data, batch_size = _data(args), _global_batch_size(args)
    schedule, eval_batch_size = _schedule(args, batch_size), args.eval_global_batch_size or batch_size
    steps = _steps(args, schedule)
    return TrainingRun(
        data=data,
        split=DEFAULT_SPLIT if args.split is None else args.split,
        num_samples=_num_samples(args, steps, batch_size, eval_batch_size),
        steps=steps,
        schedule=schedule,
        eval_batch_size=eval_batch_size,
        seq_length=args.seq_length,
        seed=args.seed,
        cache_dir=args.data_cache_path,
        legacy=args.generation == "legacy",
        surplus=args.mid_level_dataset_surplus,
        exact_epochs=args.train_data_exact_num_epochs,
        shuffle_each_epoch=args.shuffle_each_epoch,
        long_documents=(args.long_documents or "split") if args.packed else None,
        cyclic=args.dataloader_type == "cyclic",
    )
