"""What a rank file does not hold: how its makers cut a text into words, and their special tokens."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

# Those of Megatron's TikTokenizer.
PATTERNS = {
    "v1": rf"{_LEAD}+\p{{L}}+|\p{{N}}|{_SYMBOLS}+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",
}

# A Tekken file up to version 7 may leave these out.
TEKKEN_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


class Preset(NamedTuple):
    pattern: str
    ranks: int  # In its makers' file.
    names: Callable[[], list[str]]  # Of the special tokens, which follow the ranks.
    roles: dict[str, str]
    specials_are_plain_text: bool
    composes: bool = False  # Whether a text is put in NFC first.

    def special_tokens(self) -> list[str]:
        return [f"<|{name}|>" for name in self.names()]


def _reserved(group: str, numbers: Iterable[int]) -> list[str]:
    return [f"{group}reserved_special_token_{number}" for number in numbers]


def _llama3() -> list[str]:
    return [
        *("begin_of_text", "end_of_text", *_reserved("", range(2)), "finetune_right_pad_id", "step_id"),
        *("start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag", "image"),
        *_reserved("", range(2, 246)),
    ]


def _llama4() -> list[str]:
    return [
        *("begin_of_text", "end_of_text", "fim_prefix", "fim_middle", "fim_suffix"),
        *("header_start", "header_end", "eom", "eot", "step", *_reserved("text_post_train_", range(6))),
        *("python_start", "python_end", "finetune_right_pad", *_reserved("text_post_train_", range(8, 69))),
        *("image_start", "image_end", *_reserved("vision_", range(2))),
        *("tile_x_separator", "tile_y_separator", *_reserved("vision_", range(2, 6))),
        *("image", *_reserved("vision_", [6]), "patch", *_reserved("vision_", range(7, 1048))),
        *(*_reserved("reasoning_", range(8)), "reasoning_thinking_start", "reasoning_thinking_end"),
        *_reserved("", range(904)),
    ]


def _qwen() -> list[str]:
    return ["endoftext", "im_start", "im_end", *(f"extra_{number}" for number in range(205))]


_LLAMA_ROLES = {"bos": "<|begin_of_text|>", "eos": "<|end_of_text|>", "eod": "<|end_of_text|>"}

PRESETS = {
    "llama3": Preset(
        rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
        128_000,
        _llama3,
        _LLAMA_ROLES | {"pad": "<|finetune_right_pad_id|>"},
        specials_are_plain_text=True,
    ),
    "llama4": Preset(
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
        rf"|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",
        200_000,
        _llama4,
        _LLAMA_ROLES | {"pad": "<|finetune_right_pad|>"},
        specials_are_plain_text=True,
    ),
    "qwen": Preset(
        rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
        151_643,
        _qwen,
        {"eos": "<|endoftext|>", "eod": "<|endoftext|>"},
        specials_are_plain_text=False,
        composes=True,
    ),
}
