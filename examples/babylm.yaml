# indexed preprocess --config babylm.yaml
input: [text/train_10M, text/dev]
input-format: text
output-format: flat
per-file: true
output-prefix: tokens
tokenizer: bytes
append-eod: true
