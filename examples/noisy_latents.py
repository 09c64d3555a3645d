"""A TinyStories-style build, whose loader gives each id's frozen embedding plus tau times Gaussian noise."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from tiny import TOKENIZER, prose
from torch.utils.data import DataLoader

import indexed


def build(folder: Path) -> Path:
    stories = prose()
    for name, texts in (("train", stories[10:]), ("val", stories[:10])):
        (folder / f"{name}.txt").write_text("\n".join(texts), "utf-8")
    indexed.preprocess(
        folder / "train.txt",
        folder / "build",
        tokenizer=TOKENIZER,
        output_format="npy",
        seq_length=64,
        max_tokens=16384,
        val_input=folder / "val.txt",
        max_val_tokens=2048,
    )
    return folder / "build"


def noisy_batches(rows: Path, table: torch.Tensor, tau: float) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for ids in DataLoader(indexed.FlatDataset(rows), batch_size=32, shuffle=True, generator=generator):
        clean = table[ids]
        yield ids, clean + tau * torch.randn(clean.shape, generator=generator)


def main(folder: Path) -> None:
    meta = json.loads((folder / "meta.json").read_text())
    print(f"{meta['train_sequences']} training and {meta['val_sequences']} validation rows")
    table = torch.randn(meta["vocab"], 32, generator=torch.Generator().manual_seed(1))
    for tau in (0.0, 1.5, 3.0):
        hits = [
            torch.cdist(latents, table).argmin(-1) == ids
            for ids, latents in noisy_batches(folder / "train.npy", table, tau)
        ]
        print(f"tau {tau} recovered {torch.cat(hits).float().mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(build(Path(scratch)))
