"""Fine-tune a tiny model of SmolLM2's architecture on packed conversations, with its real tokenizer."""

import json
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import indexed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LENGTH, STEPS = 160, 40


def tiny_model() -> torch.nn.Module:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2}
    config = AutoConfig.from_pretrained(MODEL, num_attention_heads=2, num_key_value_heads=1, **sizes)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def packed_loss(model: torch.nn.Module, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """transformers sees where the positions restart, and keeps attention inside each document."""
    states = model.model(input_ids=batch["tokens"], position_ids=batch["position_ids"], use_cache=False)
    chosen = batch["loss_mask"].bool()
    logits = model.lm_head(states.last_hidden_state[chosen])
    return torch.nn.functional.cross_entropy(logits, batch["labels"][chosen])


def main(folder: Path) -> None:
    with open(folder / "help.jsonl", "w") as file:
        for name, page in topics.items():
            answer = " ".join(page.replace("*", "").split()[:20])
            turns = [
                {"role": "user", "content": f"Explain {name}."},
                {"role": "assistant", "content": answer},
            ]
            print(json.dumps({"messages": turns}), file=file)
    summary = indexed.preprocess(folder / "help.jsonl", folder / "help", tokenizer=MODEL, chat_key="messages")

    train = indexed.PackedDataset(summary.datasets[0].prefix, seq_length=SEQ_LENGTH, num_samples=2 * STEPS)
    print(train.counts)
    model = tiny_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step, batch in enumerate(islice(torch.utils.data.DataLoader(train, batch_size=2), STEPS)):
        print(f"step {step} loss {tiny.descend(optimizer, packed_loss(model, batch)):.4f}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
