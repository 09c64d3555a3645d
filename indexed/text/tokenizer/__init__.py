"""Reference tokenizers: they define the ids. Importing this package loads none of their libraries."""

from indexed.text.tokenizer.base import Backend, Encoded, Tokenizer
from indexed.text.tokenizer.load import TYPES, load_tokenizer

__all__ = ["TYPES", "Backend", "Encoded", "Tokenizer", "load_tokenizer"]
