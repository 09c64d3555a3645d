"""The cyclic sampler against listing torch's permutation, which is how Megatron starts an epoch."""

from collections.abc import Iterator

from benchmarks.harness import Row, Setting, best_seconds, speedup
from indexed.samples.sampler import PretrainingSampler

BATCH = 8


def rows(setting: Setting, *, samples: int = 10_000_000) -> Iterator[Row]:
    import torch

    def baseline() -> list[int]:
        generator = torch.Generator().manual_seed(0)
        return torch.randperm(samples - samples % BATCH, generator=generator).tolist()[:BATCH]

    def ours() -> list[int]:
        return next(iter(PretrainingSampler(samples, micro_batch_size=BATCH, cyclic=True)))

    if ours() != baseline():
        raise RuntimeError("the cyclic order differs from torch's permutation")
    seconds = best_seconds(baseline, ours, rounds=setting.rounds)
    yield speedup(f"First cyclic batch of {samples:,} samples", *seconds, at_least=1)
