"""Score each sample by the rarity of its tokens, then train from the commonest text to the rarest."""

from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import tiny
import torch

import indexed
from indexed.curriculum import CurriculumSampler, TrainingSamples, analyze

SEQ_LENGTH, STEPS = 64, 40


def main(folder: Path) -> None:
    prefix = tiny.preprocessed(tiny.prose(), folder / "prose")
    samples = TrainingSamples(prefix, seq_length=SEQ_LENGTH, split="1", generation="core")
    rarity = analyze(samples, folder, metrics=["vocab_rarity"], workers=1)["vocab_rarity"]

    # The same data, length and seed, so its samples are the ones that were scored.
    train = indexed.GPTDataset(prefix, seq_length=SEQ_LENGTH)
    by_rarity = {
        "index_to_sample_path": folder / "vocab_rarity/vocab_rarity_index_to_sample",
        "difficulty_type": "percentile",
        "clustering_type": "schedule_based",
        "min_difficulty": 5,
        "max_difficulty": 100,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": STEPS, "difficulty_step": 5},
    }
    sampler = CurriculumSampler(train, metrics={"rarity": by_rarity}, micro_batch_size=8)
    print(f"Rarity goes from {rarity.min()} to {rarity.max()}. Training starts at {sampler.difficulties(1)}.")

    torch.manual_seed(0)
    model = tiny.Transformer(SEQ_LENGTH)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step, batch in enumerate(islice(torch.utils.data.DataLoader(train, batch_sampler=sampler), STEPS)):
        loss = tiny.masked_loss(model(batch["tokens"]), batch["labels"], batch["loss_mask"])
        print(f"step {step} loss {tiny.descend(optimizer, loss):.4f}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
