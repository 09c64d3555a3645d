"""The options that choose the output's format, and which of them go together."""

from dataclasses import dataclass
from typing import Any

from indexed.errors import OptionError
from indexed.format.convert import FORMATS
from indexed.format.npy import Cut

_VALIDATION = ("val_input", "val_split", "val_fraction")


@dataclass(frozen=True, kw_only=True)
class Shape:
    output_format: str = "indexed"
    per_file: bool = False
    seq_length: int | None = None
    val_input: Any = None
    val_split: str | None = None
    val_fraction: float | None = None
    max_val_tokens: int | None = None

    def check(self, *, sharded: bool, split_sentences: bool) -> None:
        kind = self.output_format
        if kind not in FORMATS:
            raise OptionError(f"--output-format must be one of {', '.join(FORMATS)}, not {kind!r}")
        if sharded and (kind != "indexed" or self.per_file):
            raise OptionError("--shard writes parts of one indexed dataset: merge them, then convert that")
        if split_sentences and kind != "indexed":
            raise OptionError(f"--split-sentences needs an index, and {kind} output has none")
        if kind == "npy" and self.per_file:
            raise OptionError("--per-file goes with --output-format indexed or flat")
        if kind != "npy" and (flags := self._given("seq_length", "max_val_tokens", *_VALIDATION)):
            raise OptionError(f"{flags[0]} goes with --output-format npy")
        if len(flags := self._given(*_VALIDATION)) > 1:
            raise OptionError(f"give one of {' and '.join(flags)}")
        if self.max_val_tokens is not None and not flags:
            raise OptionError("--max-val-tokens needs --val-input, --val-split or --val-fraction")

    def cut(self, max_tokens: int | None) -> Cut | None:
        if self.output_format != "npy":
            return None
        if self.seq_length is None:
            raise OptionError("--output-format npy needs --seq-length")
        return Cut(self.seq_length, max_tokens, self.max_val_tokens, self.val_fraction)

    def _given(self, *names: str) -> list[str]:
        return [f"--{name.replace('_', '-')}" for name in names if getattr(self, name) is not None]
