"""What the training examples share: text from the running Python, and a model that a CPU trains quickly."""

import json
import sysconfig
import tokenize
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import indexed

TOKENIZER = indexed.load_tokenizer("bytes")

torch.set_num_threads(1)  # Threads only slow down a model this small.


def prose() -> list[str]:
    """The pages of `help()`, with their lines joined."""
    return [" ".join(page.split()) for page in topics.values()]


def code() -> list[str]:
    """The standard library's `email` package."""
    texts = []
    for path in sorted(Path(sysconfig.get_path("stdlib"), "email").glob("*.py")):
        with tokenize.open(path) as source:
            texts.append(source.read())
    return texts


def preprocessed(texts: Iterable[str], name: Path) -> str:
    """Tokenize a document for each text, and give the dataset's prefix."""
    corpus = name.with_suffix(".jsonl")
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    indexed.preprocess(corpus, name, tokenizer=TOKENIZER, append_eod=True, workers=1)
    return f"{name}_text_document"


class Transformer(nn.Module):
    """Gives logits for every position. Without `causal`, a token also sees those after it."""

    def __init__(self, seq_length: int, *, causal: bool = True, width: int = 32) -> None:
        super().__init__()
        self.causal = causal
        self.tokens = nn.Embedding(TOKENIZER.vocab_size, width)
        self.positions = nn.Embedding(seq_length, width)
        self.layer = nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, TOKENIZER.vocab_size)

    def forward(self, tokens: torch.Tensor, hidden: torch.Tensor | None = None) -> torch.Tensor:
        """`hidden` is true at the positions that no token may look at."""
        length = tokens.shape[1]
        future = torch.ones(length, length, dtype=torch.bool).triu(1) if self.causal else None
        states = self.tokens(tokens) + self.positions.weight[:length]
        return self.head(self.layer(states, src_mask=future, src_key_padding_mask=hidden))


def masked_loss(logits: torch.Tensor, labels: torch.Tensor, loss_mask: torch.Tensor) -> torch.Tensor:
    chosen = loss_mask.bool()
    return nn.functional.cross_entropy(logits[chosen], labels[chosen])


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
