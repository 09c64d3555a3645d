"""GPT-2 and BERT tokenizers built from their vocabulary files, as either Megatron generation reads them."""

import io
import json
from collections.abc import Sequence

from indexed.errors import TokenizerError
from indexed.text.tokenizer.facts import Facts, remembered_facts
from indexed.text.tokenizer.files import TokenizerFile
from indexed.text.tokenizer.old_wordpiece import OldWordPiece
from indexed.text.tokenizer.serialized import (
    SerializedTokenizer,
    describe,
    frame_of,
    special_strings_of,
)

END_OF_TEXT = "<|endoftext|>"
_BERT_ROLES = {"pad": "[PAD]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}


def gpt2(
    vocab_file: str, merge_file: str, *, legacy: bool, special_tokens: Sequence[str]
) -> SerializedTokenizer:
    vocab, merges = TokenizerFile(vocab_file, "vocabulary file"), TokenizerFile(merge_file, "merge file")
    facts = remembered_facts(
        f"{vocab_file} and {merge_file}",
        "tokenizers",
        ["gpt2", vocab.digest, merges.digest, legacy, special_tokens],
        lambda: _gpt2_facts(dict(json.loads(vocab.read())), merges.read(), legacy, special_tokens),
    )
    return SerializedTokenizer(vocab_file, facts, add_special_tokens=False)


def wordpiece(
    vocab_file: str, *, lowercase: bool, legacy: bool, add_special_tokens: bool, special_tokens: Sequence[str]
) -> SerializedTokenizer:
    file = TokenizerFile(vocab_file, "vocabulary file")

    def compute() -> Facts:
        vocabulary = {line.strip(): number for number, line in enumerate(_lines(file.read()))}
        if missing := [token for token in ("[UNK]", *_BERT_ROLES.values()) if token not in vocabulary]:
            raise TokenizerError(f"{vocab_file} is not a BERT vocab.txt: it has no line {missing[0]}")
        return _wordpiece_facts(vocabulary, lowercase, legacy, special_tokens)

    facts = remembered_facts(
        vocab_file, "tokenizers", ["bert", file.digest, lowercase, legacy, special_tokens], compute
    )
    if legacy:
        return OldWordPiece(vocab_file, facts, lowercase=lowercase, add_special_tokens=add_special_tokens)
    return SerializedTokenizer(vocab_file, facts, add_special_tokens=add_special_tokens)


def _lines(content: bytes) -> list[str]:
    # Not splitlines(), which also cuts at characters that vocabularies hold as tokens.
    return list(io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig"))


def _gpt2_facts(
    vocabulary: dict[str, int], merges: bytes, legacy: bool, special_tokens: Sequence[str]
) -> Facts:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    lines = _lines(merges)
    rules = [line for line in lines if line.strip() and not line.startswith("#version")]
    notes = []
    unknown = None
    if legacy:
        read = [line for line in lines[1:] if line.strip() and line.endswith("\n")]
        if len(read) < len(rules):
            notes.append(
                "Like the older Megatron, `legacy=True` skips the merge file's first line, and a "
                "last line with no newline. In this file that drops a real merge."
            )
        rules = read
        if not vocabulary.keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
            unknown = min(vocabulary, key=vocabulary.__getitem__)
    if odd := [rule for rule in rules if len(rule.split()) != 2]:
        raise ValueError(f"a merge is two tokens on a line, not {odd[0].strip()[:60]!r}")
    pairs = [(left, right) for left, right in map(str.split, rules)]

    built = Tokenizer(models.BPE(vocabulary, pairs, unk_token=unknown))
    built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = decoders.ByteLevel()
    if legacy:
        appended = _append(vocabulary, special_tokens)
        overrides = {"appended": appended, "specials_are_plain_text": True, "special_strings": [END_OF_TEXT]}
        return describe(vocabulary, {"eod": END_OF_TEXT}, built.to_str(), notes=notes, **overrides)
    built.add_special_tokens([END_OF_TEXT, *special_tokens])
    roles = dict.fromkeys(("eod", "bos", "eos", "cls", "sep"), END_OF_TEXT)
    return describe(built.get_vocab(), roles, built.to_str(), special_strings=special_strings_of(built))


def _wordpiece_facts(
    vocabulary: dict[str, int], lowercase: bool, legacy: bool, special_tokens: Sequence[str]
) -> Facts:
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    longest_word = 200 if legacy else 100
    built = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]", max_input_chars_per_word=longest_word))
    built.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    built.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    built.decoder = decoders.WordPiece()
    built.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, vocabulary[token]) for token in ("[CLS]", "[SEP]")],
    )
    specials = ["[UNK]", *_BERT_ROLES.values()]
    if legacy:
        appended = _append(vocabulary, ["[BOS]", "[EOS]", *special_tokens])
        roles = {**_BERT_ROLES, "bos": "[BOS]", "eos": "[EOS]", "eod": "[EOS]"}
        overrides = {"appended": appended, "specials_are_plain_text": True, "special_strings": specials}
        return describe(vocabulary, roles, built.to_str(), frame=frame_of(built), **overrides)
    built.add_special_tokens([*specials, *special_tokens])
    roles = {**_BERT_ROLES, "bos": "[CLS]", "eos": "[SEP]", "eod": "[SEP]"}
    return describe(
        built.get_vocab(),
        roles,
        built.to_str(),
        frame=frame_of(built),
        special_strings=special_strings_of(built),
    )


def _append(vocabulary: dict[str, int], tokens: Sequence[str]) -> dict[str, int]:
    """Give each missing token the next id, and return those."""
    return {
        token: vocabulary.setdefault(token, len(vocabulary)) for token in tokens if token not in vocabulary
    }
