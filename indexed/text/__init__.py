"""Input records, tokenizers and sentence splitting."""
