"""`indexed retro`."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from indexed.cli.progress import staged_progress
from indexed.cli.retro_flags import add_flags
from indexed.cli.terminal import say, say_json
from indexed.errors import OptionError
from indexed.retro import Project, RetroDataset, build
from indexed.retro.index_settings import IndexSettings

__all__ = ["add_flags", "run"]

_GPT_SETTINGS = (
    *("seq_length", "chunk_length", "split", "seed"),
    *("train_samples", "eval_interval", "eval_iters", "global_batch_size"),
)


def _given(args: argparse.Namespace, prefix: str, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, prefix + name)) is not None}


def _tokenizer(args: argparse.Namespace, **flags: str | None) -> dict[str, str] | None:
    given = {name: value for name, value in flags.items() if value is not None}
    for name, value in given.items():
        if name != "type" and (path := Path(args.retro_project_dir, value).expanduser()).exists():
            given[name] = str(path)
    return given or None


def _project(args: argparse.Namespace) -> Project:
    words = args.retro_gpt_data_path
    if not words or args.retro_gpt_seq_length is None:
        raise OptionError("give the training run's --retro-gpt-data-path and --retro-gpt-seq-length")
    if len(words) == 1 and words[0].partition(" ")[0].replace(".", "").isdigit():
        words = words[0].split()  # Scripts often pass a blend as one string.
    return Project(
        args.retro_project_dir,
        words,
        cache_dir=args.retro_gpt_data_cache_path,
        tokenizer=_tokenizer(
            args,
            type=args.retro_gpt_tokenizer_type,
            name=args.retro_gpt_tokenizer_model,
            vocab_file=args.retro_gpt_vocab_file,
            merge_file=args.retro_gpt_merge_file,
        ),
        bert_tokenizer=_tokenizer(
            args, type=args.retro_bert_tokenizer_type, vocab_file=args.retro_bert_vocab_file
        ),
        **_given(args, "retro_gpt_", *_GPT_SETTINGS),
        **_given(args, "retro_", "block_size", "doc_block_size"),
    )


def _show(args: argparse.Namespace) -> None:
    dataset = RetroDataset(
        args.retro_project_dir,
        args.show_split,
        num_neighbors=args.retro_num_neighbors,
        num_retrieved_chunks=1,
    )
    if not 0 <= args.show < len(dataset):
        raise OptionError(
            f"--show must be from 0 to {len(dataset) - 1} for {args.show_split}, not {args.show}"
        )
    item, project = dataset[args.show], dataset.project

    def neighbor(number: int, tokens: np.ndarray) -> dict[str, Any]:
        return {"id": number, "text": project.gpt.decode(tokens[tokens != project.eod].tolist())}

    own = item["text"][:-1].reshape(-1, project.chunk_length)
    chunks: list[dict[str, Any]] = [
        {
            "text": project.gpt.decode(tokens.tolist()),
            "neighbors": list(map(neighbor, ids[:, 0].tolist(), found)),
        }
        for tokens, ids, found in zip(own, item["neighbor_chunks"], item["neighbor_tokens"], strict=True)
    ]
    if args.json:
        say_json({"split": args.show_split, "sample": args.show, "chunks": chunks})
        return
    for at, chunk in enumerate(chunks):
        say(f"chunk {at}: {chunk['text']!r}")
        for each in chunk["neighbors"]:
            say(f"  neighbour {each['id']}: {each['text']!r}" if each["id"] >= 0 else "  no neighbour")


def _print(args: argparse.Namespace, report: dict[str, Any]) -> None:
    tasks = ", ".join(report["tasks"])
    if args.retro_task_validate is not None:
        say(f"Validated {tasks}: the blocks that were computed again are the same.")
    elif args.shard:
        say(f"Shard {args.shard} of {tasks} is done. When all are, run the task once without --shard.")
    else:
        say(f"Done: {tasks}. The database has {report['chunks']:,} chunks.")
    if report.get("exact"):
        say(f"Index {report['index']}: exact search, so recall@10 is 1.")
    elif "exact" in report:
        lists = f", at nprobe {report['nprobe']:,}" if report["nprobe"] else ""
        say(
            f"Index {report['index']}: recall@10 is {report['recall_at_10']:.3f} against exact search{lists}."
        )
    for split, name in report.get("neighbor_dirs", {}).items():
        say(f"{split}: {report['samples'][split]:,} samples, with neighbours in query/{name}")


def run(args: argparse.Namespace) -> None:
    if args.show is not None:
        _show(args)
        return
    names = ("tasks", "embedder", "bert_batch_size", "bert_max_chunk_length")
    with staged_progress("blocks") as progress:
        report = build(
            _project(args),
            validate=args.retro_task_validate,
            progress=progress,
            **_given(args, "", "shard", "workers", "executor", "ray_address"),
            **_given(args, "retro_", *names, *(field.name for field in fields(IndexSettings))),
        )
    if args.json:
        say_json(report)
    else:
        _print(args, report)
