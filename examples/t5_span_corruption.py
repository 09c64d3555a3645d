"""Train transformers' T5, tiny and from random weights, to restore the spans cut out of its input."""

from pathlib import Path
from tempfile import TemporaryDirectory

import tiny
import torch
from transformers import T5Config, T5ForConditionalGeneration

import indexed

SEQ_LENGTH, BATCH_SIZE, STEPS = 64, 8, 40


def main(folder: Path) -> None:
    tokenizer = indexed.load_tokenizer("bytes", extra_ids=10)  # The sentinels follow the ids in the data.
    prefix = tiny.preprocessed(tiny.prose(), folder / "prose")
    data = indexed.SpanCorruptionDataset(prefix, tokenizer=tokenizer, seq_length=SEQ_LENGTH)
    loader = torch.utils.data.DataLoader(data, batch_size=BATCH_SIZE)  # The samples are shuffled already.
    torch.manual_seed(0)
    config = T5Config(
        vocab_size=tokenizer.vocab_size,
        pad_token_id=tokenizer.pad,
        decoder_start_token_id=tokenizer.pad,
        eos_token_id=tokenizer.eos,
        d_model=32,
        d_kv=16,
        d_ff=128,
        num_layers=1,
        num_heads=2,
        dropout_rate=0.0,
    )
    model = T5ForConditionalGeneration(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    for step, batch in zip(range(STEPS), loader, strict=False):
        print(f"step {step} loss {tiny.descend(optimizer, model(**batch).loss):.4f}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
