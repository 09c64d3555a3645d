"""The tokenizers that current models use, and where their files come from."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import Setting
from indexed.text.tokenizer.presets import PRESETS
from tests import models


class Published(NamedTuple):
    name: str
    file: str
    library: str
    speedup: float  # The target.
    options: dict[str, str] = {}  # noqa: RUF012


TOKENIZERS = [
    Published("Llama 3, tokenizer.json", "llama3/tokenizer.json", "tokenizers", 10),
    Published("Llama 4, tokenizer.json", "llama4/tokenizer.json", "tokenizers", 10),
    Published("Qwen, tokenizer.json", "qwen/tokenizer.json", "tokenizers", 10),
    Published("DeepSeek, tokenizer.json", "deepseek/tokenizer.json", "tokenizers", 10),
    Published("OLMo 2, tokenizer.json", "olmo2/tokenizer.json", "tokenizers", 10),
    Published("GPT-NeoX, tokenizer.json", "neox/tokenizer.json", "tokenizers", 10),
    Published("SmolLM2, tokenizer.json", "smol/tokenizer.json", "tokenizers", 10),
    Published("Mistral, tokenizer.json", "mistral/tokenizer.json", "tokenizers", 10),
    Published("Mistral's vocabulary in Llama 2's old form", "mistral/as-llama2.json", "tokenizers", 10),
    Published("Mistral's vocabulary in Gemma's form", "mistral/as-gemma.json", "tokenizers", 10),
    Published("T5, tokenizer.json", "t5/tokenizer.json", "tokenizers", 10),
    Published("XLM-R, tokenizer.json", "xlmr/tokenizer.json", "tokenizers", 8),
    Published("Mistral, BPE .model", "mistral/tokenizer.model", "sentencepiece", 8),
    Published("Yuan, BPE .model", "yuan/tokenizer.model", "sentencepiece", 8),
    Published("T5, Unigram .model", "t5/spiece.model", "sentencepiece", 3),
    Published("XLM-R, Unigram .model", "xlmr/sentencepiece.bpe.model", "sentencepiece", 3),
    Published("Tekken", "tekken/tekken.json", "tiktoken", 3),
    Published("Megatron's TikTokenizer", "tekken/megatron.json", "tiktoken", 3, {"type": "TikTokenizer"}),
    Published("Llama 3, rank file", "llama3/tokenizer.model", "tiktoken", 3, {"preset": "llama3"}),
    Published("Llama 4, rank file", "llama4/tokenizer.model", "tiktoken", 3, {"preset": "llama4"}),
    Published("Qwen, rank file", "qwen/qwen.tiktoken", "tiktoken", 3, {"preset": "qwen"}),
]
_ON_THE_HUB = {"smol": models.SMOL, "t5": models.T5, "xlmr": models.XLMR}
_RANK_FILES = {each.options["preset"]: each.file for each in TOKENIZERS if "preset" in each.options}


def chosen(setting: Setting) -> Iterator[tuple[Published, Path]]:
    for each in TOKENIZERS:
        if setting.only and not any(
            word.lower() in f"{each.name} {each.file}".lower() for word in setting.only
        ):
            continue
        try:
            path = _path(each.file, setting)
        except FileNotFoundError as error:
            print(f"Skipped {each.name}: {error}")
            continue
        yield each, path


def _path(file: str, setting: Setting) -> Path:
    family, name = file.split("/")
    if setting.tokenizers and (setting.tokenizers / file).exists():
        return (setting.tokenizers / file).absolute()
    if file in models.IN_WHEELS:
        return models.from_wheel(file)
    if family in _ON_THE_HUB:
        return models.folder(_ON_THE_HUB[family]) / name
    if family == "yuan":
        raise FileNotFoundError(f"it is not downloaded, so put it at {file} in the folder of --tokenizers")
    (path := setting.scratch / file).parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(_converted(family, name, setting)))
    return path


def _converted(family: str, name: str, setting: Setting) -> Any:
    """The forms that only the hub's gated models have."""
    if family == "tekken":
        return json.loads(_path("tekken/tekken.json", setting).read_bytes())["vocab"]
    if family in _RANK_FILES:
        from transformers.convert_slow_tokenizer import TikTokenConverter

        preset = PRESETS[family]
        ranks = str(_path(_RANK_FILES[family], setting))
        built = TikTokenConverter(
            ranks, preset.pattern, extra_special_tokens=preset.special_tokens()
        ).converted()
        return json.loads(built.to_str()) | {"normalizer": {"type": "NFC"} if preset.composes else None}
    if name == "tokenizer.json":
        from transformers import LlamaTokenizer

        built = LlamaTokenizer.from_pretrained(_path("mistral/tokenizer.model", setting).parent)
        return json.loads(built.backend_tokenizer.to_str())
    steps = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    split = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    if name == "as-llama2.json":
        steps.insert(0, {"type": "Prepend", "prepend": "▁"})
    return json.loads(_path("mistral/tokenizer.json", setting).read_bytes()) | {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": split if name == "as-gemma.json" else None,
    }
