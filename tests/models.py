"""The public tokenizers that the tests download."""

from functools import cache
from pathlib import Path

GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
BERT_CASED = "google-bert/bert-base-cased"
T5 = "google-t5/t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

FILES = ["tokenizer*.json", "special_tokens_map.json", "config.json", "vocab.*", "merges.txt", "*.model"]


@cache
def folder(model):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=FILES))
