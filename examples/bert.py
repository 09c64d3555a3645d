"""Train a BERT to fill in masked tokens, on a dataset of sentences written with the builder."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tiny
import torch

import indexed

SEQ_LENGTH, BATCH_SIZE, STEPS = 96, 8, 40


def write_sentences(prefix: Path) -> None:
    """`indexed preprocess --split-sentences` does this better, but needs NLTK's Punkt data."""
    with indexed.MMapIndexedDatasetBuilder(f"{prefix}.bin", dtype=np.uint16) as builder:
        for page in tiny.prose():
            for sentence in re.split(r"(?<=[.:?]) ", page):
                # One sentence of over 512 tokens would rule out its whole document.
                builder.add_item(tiny.TOKENIZER.encode(sentence)[:512])
            builder.end_document()


def main(folder: Path) -> None:
    write_sentences(folder / "prose")
    data = indexed.BERTDataset(folder / "prose", tokenizer=tiny.TOKENIZER, seq_length=SEQ_LENGTH)
    loader = torch.utils.data.DataLoader(data, batch_size=BATCH_SIZE)  # The samples are shuffled already.
    torch.manual_seed(0)
    model = tiny.Transformer(SEQ_LENGTH, causal=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    for step, batch in zip(range(STEPS), loader, strict=False):
        logits = model(batch["text"], hidden=batch["padding_mask"] == 0)
        loss = tiny.masked_loss(logits, batch["labels"], batch["loss_mask"])
        print(f"step {step} loss {tiny.descend(optimizer, loss):.4f}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
