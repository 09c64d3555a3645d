"""Which engine a job runs on."""

from dataclasses import dataclass

from indexed.text.engines.encoder import Encoder
from indexed.text.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class EngineChoice:
    tokenizer: Tokenizer
    name: str
    reason: str | None

    def start(self) -> Encoder:
        return Encoder(self.tokenizer)


def choose_engine(tokenizer: Tokenizer, mode: str = "auto") -> EngineChoice:
    return EngineChoice(tokenizer, "reference", "no accelerator serves this tokenizer")
