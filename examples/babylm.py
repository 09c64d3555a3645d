"""BabyLM's layout from babylm.yaml: a .bin for each text file, read by np.memmap and by a DataLoader."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from tiny import code, prose
from torch.utils.data import ConcatDataset, DataLoader

import indexed


def main(folder: Path) -> None:
    for name, texts in (("manual", prose()), ("email", code())):
        for path, part in ((f"train_10M/{name}.train", texts[3:]), (f"dev/{name}.dev", texts[:3])):
            file = folder / "text" / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("\n".join(part), "utf-8")

    config = Path(__file__).resolve().with_suffix(".yaml")
    command = [sys.executable, "-m", "indexed", "preprocess", "--config", str(config)]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    tokens = folder / "tokens"
    for file in sorted(tokens.rglob("*.bin")):
        print(f"{file.relative_to(tokens)}: {len(np.memmap(file, np.uint16, 'r'))} tokens")

    windows = ConcatDataset(
        indexed.FlatDataset(file, seq_length=129) for file in sorted(tokens.glob("train_10M/*.bin"))
    )
    batch = next(iter(DataLoader(windows, 8, shuffle=True, generator=torch.Generator().manual_seed(0))))
    print(f"inputs {list(batch[:, :-1].shape)}, labels {list(batch[:, 1:].shape)}, {batch.dtype}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
