"""Every part of a tokenizer.json that has a translation gives the ids of `tokenizers`."""

import random

import pytest

from indexed.text.engines import models
from indexed.text.engines.program import build_program
from indexed.text.engines.stages import Unsupported
from indexed.text.tokenizer import load_tokenizer
from tests.text.engines import structures as parts
from tests.text.engines.differential import PROSE, Comparison, awkward_texts, long_words, saved, seeds
from tests.text.engines.structures import added, byte_level, config, metaspace, replace, split, step, strip

BERT = step("BertNormalizer", clean_text=True, handle_chinese_chars=True, strip_accents=None, lowercase=True)
LEARNED = [*map(step, ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt")), BERT]
NORMALIZERS = [
    *LEARNED,
    step("Prepend", prepend="▁"),
    step("Prepend", prepend="a long prefix " * 3),
    *(strip(left=left, right=right) for left, right in [(True, False), (False, True), (True, True)]),
    *(
        replace(new, String=old)
        for old, new in [(" ", "▁"), ("é", ""), ("a", "a much longer text"), ("''", '"')]
    ),
    *(replace(new, Regex=old) for old, new in [(" {2,}", " "), (r"\s+", "▁"), ("the|t", "")]),
]
PRE_TOKENIZERS = [
    *(metaspace(scheme, split=splits) for scheme in ("always", "first", "never") for splits in (True, False)),
    metaspace(symbol="]"),
    *(step("Digits", individual_digits=alone) for alone in (True, False)),
    *(step("Punctuation", behavior=behavior) for behavior in ("Isolated", "Contiguous")),
    step("WhitespaceSplit"),
    step("BertPreTokenizer"),
    *(split(behavior, String=" ") for behavior in ("MergedWithNext", "MergedWithPrevious", "Contiguous")),
    split("MergedWithNext", String="."),
    *(
        split(kind, invert=invert, String="..")
        for kind in ("Isolated", "Removed")
        for invert in (True, False)
    ),
    split("Removed", invert=True, Regex=r"\p{L}+|\p{N}{1,3}"),
]
MODELS = {
    "BPE": parts.character_bpe,
    "BPE that fuses unknowns": lambda: parts.character_bpe(fuse_unk=True),
    "BPE with byte fallback": lambda: parts.character_bpe(byte_fallback=True, fuse_unk=True),
    "Unigram": parts.unigram,
    "Unigram with byte fallback": lambda: parts.unigram(byte_fallback=True),
    "WordPiece": parts.wordpiece,
    "WordPiece with no prefix": lambda: parts.wordpiece("", 260),
}
TOKENS = ("<s>", "<s>>", "s>", "[MASK]", "The", "  ", "\n", " x", "é", "ﬁ", "f", "中", "▁", "a b")


@pytest.fixture
def loaded(tmp_path):
    return lambda *arguments, **more: load_tokenizer(saved(config(*arguments, **more), tmp_path))


def described(each):
    return " ".join(map(ascii, each.values()))[:60]


@pytest.mark.parametrize("normalizer", NORMALIZERS, ids=described)
def test_normalizers(loaded, normalizer):
    tokenizer = loaded(parts.byte_bpe(), [normalizer], [byte_level()], [added("<s>")])
    Comparison(tokenizer).check(awkward_texts(1, ["<s>"], count=900))


def test_precompiled_rules_follow_graphemes(loaded):
    tokenizer = loaded(parts.byte_bpe(), [parts.precompiled()], [byte_level()])
    joining = ["²", "ª", "\u0d4e", "\u0600", "\u200d", "™", "\r", "\n", "\u0301", "ำ", "ﾞ", "\x01", "🇦"]
    Comparison(tokenizer).check(awkward_texts(2, joining, count=3000))


@pytest.mark.parametrize("pre_tokenizer", PRE_TOKENIZERS, ids=described)
def test_pre_tokenizers(loaded, pre_tokenizer):
    tokenizer = loaded(
        parts.byte_bpe(), [], [pre_tokenizer, byte_level(add_prefix_space=True)], [added("<s>")]
    )
    Comparison(tokenizer).check(awkward_texts(3, ["<s>", "."]))


@pytest.mark.parametrize("name", MODELS)
def test_models(loaded, name):
    for pre_tokenizers in ([], [step("WhitespaceSplit")]):
        comparison = Comparison(loaded(MODELS[name](), [], pre_tokenizers))
        comparison.check([*PROSE, *awkward_texts(4, ["##", "<0x41>"]), *long_words(4)])
        comparison.check(["<unk>", "😀<unk>😀", "a<unk><unk>"], by_reference=1)


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_byte_level_models_with_unreachable_tokens_and_missing_bytes(loaded, ignore_merges):
    model = parts.byte_bpe(ignore_merges=ignore_merges)
    model["vocab"] |= {"zebra": 1000, "q" * 300: 1001}
    del model["vocab"]["Ā"]  # The byte 0.
    comparison = Comparison(loaded(model, [], [byte_level(use_regex=True)]))
    comparison.check([*awkward_texts(5, ["\0", "zebra"]), *long_words(5), "q" * 300, "\0" * 300])


@pytest.mark.parametrize("flag", parts.FLAGS)
@pytest.mark.parametrize("normalizers", [[], [step("Lowercase")]])
def test_added_token_flags(loaded, flag, normalizers):
    tokens = [added("<S>", flag), added("The", flag), added("<S>>"), added("  ")]
    comparison = Comparison(loaded(parts.byte_bpe(), normalizers, [byte_level()], tokens))
    texts = awkward_texts(6, ["<S>", "<s>", ">", "\u3000"])
    comparison.check(texts, by_reference=0.6 if flag == "single_word" else 0)


def test_a_token_of_white_space_that_another_has_stripped_is_dropped(loaded):
    tokens = [added("<s>", "rstrip"), added("\n", "lstrip", "rstrip")]
    comparison = Comparison(loaded(parts.byte_bpe(), [], [byte_level()], tokens))
    comparison.check(["<s>\n", "a\n\nb", "<s> a", "a"], by_reference=0.5)


def test_what_is_left_of_the_first_character_is_still_the_start(loaded):
    tokenizer = loaded(
        parts.character_bpe(), [step("NFKC")], [metaspace("first")], [added("f", "normalized")]
    )
    Comparison(tokenizer).check(["ﬁx", "it"], by_reference=0.5)


def test_a_token_that_gains_spaces_forbids_splitting_at_them(loaded):
    def splits(token):
        tokenizer = loaded(
            parts.wordpiece(), [BERT], [step("BertPreTokenizer")], [added(token, "normalized")]
        )
        return build_program(tokenizer).splits_at_spaces

    assert (splits("ab"), splits("a b"), splits("a中")) == (True, False, False)


def sentencepiece_forms():
    llama = parts.character_bpe(byte_fallback=True, fuse_unk=True)
    rules, to_symbol = parts.precompiled(), replace("▁", String=" ")
    return {
        "old Llama 2": (llama, [step("Prepend", prepend="▁"), to_symbol], []),
        "Llama 2 and Mistral": (llama, [], [metaspace("first", split=False)]),
        "Gemma": (llama, [to_symbol], [split("MergedWithPrevious", String=" ")]),
        "old T5": (parts.unigram(), [rules], [step("WhitespaceSplit"), metaspace()]),
        "T5": (
            parts.unigram(),
            [rules, strip(left=False, right=True), replace("▁", Regex=" {2,}")],
            [metaspace("first")],
        ),
        "XLM-R": (parts.unigram(), [rules, replace(" ", Regex=" {2,}")], [metaspace()]),
    }


@pytest.mark.parametrize("name", ["old Llama 2", "Llama 2 and Mistral", "Gemma", "old T5", "T5", "XLM-R"])
def test_the_forms_of_converted_sentencepiece_models(loaded, name):
    tokens = [added("<s>", "special"), added("</s>", "normalized"), added("<mask>", "special", "lstrip")]
    comparison = Comparison(loaded(*sentencepiece_forms()[name], tokens))
    comparison.check(PROSE)
    texts = awkward_texts(7, ["<s>", "</s>", "<mask>", "▁"], count=600)
    comparison.check(texts, by_reference=0.5 if name == "T5" else 0)


@seeds(40)
def test_random_structures(loaded, monkeypatch, seed):
    generator = random.Random(seed)
    if seed % 2:  # So small that it is cleared every few words.
        monkeypatch.setattr(models, "CACHE_SLOTS", 16)
        monkeypatch.setattr(models, "CACHE_OVERFLOW", 600)
    while True:
        normalizers = generator.sample([*NORMALIZERS, parts.precompiled()], generator.randint(0, 3))
        pre_tokenizers = generator.sample(PRE_TOKENIZERS, generator.randint(0, 2))
        model = generator.choice(list(MODELS.values()))()
        if generator.random() < 0.3:
            model = parts.byte_bpe(ignore_merges=generator.random() < 0.5)
            pre_tokenizers.append(byte_level(use_regex=seed % 3 > 0, add_prefix_space=seed % 5 > 2))
        spellings = generator.sample(TOKENS, generator.randint(0, 4))
        tokens = [
            added(each, *generator.sample(parts.FLAGS[1:], generator.randint(0, 3))) for each in spellings
        ]
        try:
            comparison = Comparison(loaded(model, normalizers, pre_tokenizers, tokens))
            texts = [*awkward_texts(seed, spellings), *long_words(seed)[:10]]
            comparison.tokenizer.encode_batch(texts)
            break
        except Unsupported:
            continue
        except BaseException as error:  # The library panics on some tokens that strip each other.
            if type(error).__name__ != "PanicException":
                raise
    comparison.check(texts, by_reference=0.95)


@seeds(3)
def test_unigram_ties_depend_on_the_total_so_far(loaded, seed):
    generator = random.Random(seed)
    words = [generator.choice("-. ") * generator.randint(1, 12) for _ in range(20)] + PROSE[0].split()[:50]
    texts = ["".join(generator.choices(words, k=size)) for size in (10, 100, 1000, 20_000)]
    Comparison(loaded(parts.unigram(seed=seed))).check(texts)


@pytest.mark.parametrize("texts", [[], [""], ["", ""], [" "], ["<s>"] * 3, ["\0"]])
def test_batches_with_next_to_nothing(loaded, texts):
    normalizers = [step("Nmt"), strip(left=True, right=True), replace("", Regex="the|t")]
    Comparison(loaded(parts.unigram(), normalizers, [metaspace()], [added("<s>")])).check(texts)


def test_texts_that_grow_many_times_over(loaded):
    tokenizer = loaded(parts.character_bpe(byte_fallback=True), [step("NFKC")], [metaspace()])
    Comparison(tokenizer).check(["ﷺ" * 3000, "ﷺ\u0301" * 3000, " " * 5000])


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: (parts.byte_bpe(dropout=0.1), [], [byte_level()]), "dropout"),
        (lambda: (parts.character_bpe(end_of_word_suffix="</w>"),), "end_of_word_suffix"),
        (lambda: (parts.character_bpe(unk_token=None),), "leaves out unknown characters"),
        (lambda: (parts.byte_bpe(), [], [byte_level(), step("WhitespaceSplit")]), "follows its ByteLevel"),
        (lambda: (parts.unigram(), [], [byte_level()]), "byte-level Unigram"),
        (lambda: (parts.unigram(), [], [step("UnicodeScripts")]), "UnicodeScripts pre-tokenizer"),
        (lambda: (parts.unigram(), [step("ByteLevel")]), "ByteLevel normalizer"),
        (lambda: (parts.unigram(), [strip(left=True, right=True)], [metaspace("first")]), "before Metaspace"),
        (lambda: (parts.unigram(), [], [step("WhitespaceSplit"), metaspace("first")]), "start of a text"),
        (lambda: (parts.unigram(), [], [split("MergedWithNext", Regex="a+")]), "MergedWithNext"),
        (lambda: (parts.unigram() | {"byte_fallback": True},), "lacks a token for some"),
        (lambda: (step("WordLevel", vocab={"a": 0}, unk_token="a"),), "WordLevel model"),
    ],
)
def test_refusals(loaded, build, reason):
    with pytest.raises(Unsupported, match=reason):
        build_program(loaded(*build()))
