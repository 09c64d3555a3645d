"""Train a GPT on a blend with two ranks, then resume from a checkpoint and get the same losses again."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import tiny
import torch
import torch.distributed as dist

import indexed

SEQ_LENGTH, MICRO_BATCH_SIZE, RANKS, STEPS, SAVE_AFTER = 64, 4, 2, 40, 25
GLOBAL_BATCH_SIZE = MICRO_BATCH_SIZE * RANKS


def train(blend: dict[str, float], checkpoint: Path, *, resume: bool) -> None:
    rank = dist.get_rank()
    splits = indexed.build_splits(
        indexed.GPTDataset,
        blend,
        split="9,1",
        num_samples=(STEPS * GLOBAL_BATCH_SIZE, 0, 0),
        seq_length=SEQ_LENGTH,
    )
    data = cast(indexed.BlendedDataset, splits[0])  # The other two, of 0 samples, are None.
    sampler = indexed.PretrainingSampler(data, micro_batch_size=MICRO_BATCH_SIZE, rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(tiny.Transformer(SEQ_LENGTH))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    if resume:
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        sampler.load_state_dict(saved["sampler"])

    first = sampler.state_dict()["consumed"] // GLOBAL_BATCH_SIZE
    loader = torch.utils.data.DataLoader(data, batch_sampler=sampler)
    for step, batch in enumerate(loader, first):
        loss = tiny.masked_loss(model(batch["tokens"]), batch["labels"], batch["loss_mask"])
        total = torch.tensor(tiny.descend(optimizer, loss))
        dist.all_reduce(total)
        if rank == 0:
            print(f"{'resumed ' if resume else ''}step {step} loss {total.item() / RANKS}", flush=True)
        if rank == 0 and step + 1 == SAVE_AFTER:
            # Counted here, since a loader with workers draws from the sampler ahead of training.
            position = sampler.state_dict(consumed=(step + 1) * GLOBAL_BATCH_SIZE)
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "sampler": position},
                checkpoint,
            )


def run_rank(rank: int, blend: dict[str, float], folder: Path) -> None:
    dist.init_process_group("gloo", init_method=(folder / "ranks").as_uri(), rank=rank, world_size=RANKS)
    train(blend, folder / "checkpoint.pt", resume=False)
    dist.barrier()
    train(blend, folder / "checkpoint.pt", resume=True)
    dist.barrier()
    dist.destroy_process_group()


def main(folder: Path) -> None:
    blend = {
        tiny.preprocessed(tiny.prose(), folder / "prose"): 0.7,
        tiny.preprocessed(tiny.code(), folder / "code"): 0.3,
    }
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(run_rank, (blend, folder), nprocs=RANKS)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
