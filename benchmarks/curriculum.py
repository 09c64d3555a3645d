"""The analyzer against DeepSpeed's, each with 2 processes, over the same samples."""

import shutil
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.harness import Row, Setting, best_seconds, speedup
from benchmarks.preprocess import run_tool
from indexed.curriculum import TrainingSamples, analyze
from indexed.curriculum.files import metric_prefix, read_numbers
from tests import deepspeed_oracle as oracle

SAMPLES = 200_000


def rows(setting: Setting) -> Iterator[Row]:
    torch.set_num_threads(1)  # DeepSpeed forks, which hangs once torch has started threads.
    ours, theirs = setting.scratch / "ours", setting.scratch / "theirs"
    run_tool(setting.large_corpus, setting.scratch / "o", "--append-eod", "--max-tokens", SAMPLES * 1024)
    samples = TrainingSamples(setting.scratch / "o_text_document", seq_length=1024, split="1")
    frequencies = analyze(samples, ours, metrics=["total_vocab_freq"])["total_vocab_freq"]
    # DeepSpeed reads through our fast dataset too, so that only the analyzers differ.
    dataset = oracle.Indexed(samples.__getitem__, len(samples))

    def deepspeed() -> None:
        shutil.rmtree(theirs, ignore_errors=True)
        function = oracle.torch_metric("vocab_rarity", frequencies)
        options = {"batch_size": 1000, "num_threads": 2, "num_threads_reduce": 2}
        analyzer = oracle.analyzer(dataset, theirs, "vocab_rarity", function, **options)
        analyzer.run_map()
        analyzer.run_reduce()

    def indexed() -> None:
        for task in ("map", "reduce"):
            analyze(samples, ours, metrics=["vocab_rarity"], task=task, num_threads=2, workers=2)

    times = best_seconds(deepspeed, indexed, rounds=setting.rounds)
    values = [
        read_numbers(metric_prefix(save, "vocab_rarity", "sample_to_metric")) for save in (ours, theirs)
    ]
    if not np.array_equal(*values):
        raise RuntimeError("the two analyzers gave different values")
    yield speedup(
        f"vocab_rarity of {len(samples):,} samples of 1,025 tokens, against DeepSpeed", *times, at_least=10
    )
