"""Train on `MMapIndexedDataset` alone: each step reads a random stretch of a few random documents."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tiny
import torch

import indexed

SEQ_LENGTH, BATCH_SIZE, STEPS = 64, 8, 40


def main(folder: Path) -> None:
    data = indexed.MMapIndexedDataset(tiny.preprocessed(tiny.prose(), folder / "prose"))
    long_enough = np.flatnonzero(data.sizes > SEQ_LENGTH)
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    model = tiny.Transformer(SEQ_LENGTH)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    for step in range(STEPS):
        rows = [
            data.get(number, offset=rng.integers(data.sizes[number] - SEQ_LENGTH), length=SEQ_LENGTH + 1)
            for number in rng.choice(long_enough, BATCH_SIZE)
        ]
        # The rows are read-only views of the file, in its narrow type. torch wants its own int64 copy.
        tokens = torch.from_numpy(np.stack(rows, dtype=np.int64))
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        print(f"step {step} loss {tiny.descend(optimizer, loss):.4f}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
