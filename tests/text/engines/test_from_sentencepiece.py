"""SentencePiece models, trained with random options, give the ids of `sentencepiece`."""

import random

import pytest

from indexed.text.engines import models
from indexed.text.engines.program import build_program
from indexed.text.engines.stages import Unsupported
from indexed.text.tokenizer import load_tokenizer
from tests.text.engines.differential import PROSE, Comparison, awkward_texts, long_words, seeds
from tests.text.engines.structures import saved_pieces, train_pieces, usual_pieces

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
SYMBOLS = ("<sep>", "<sep>>", "\n", "\n\n", "▁▁", "he", "the▁", "a b", "²", "ﬁ", "1", "\t", "😀", "..")
RULES = {"a": "b", "ab": "", "The": "a  b ", "é": " ", "\t": "  ", "x": "▁", "12": "twelve" * 9, "--": "—"}


def write_rules(rules, path):
    def codes(text):
        return " ".join(f"{ord(character):X}" for character in text)

    path.write_text("".join(f"{codes(old)}\t{codes(new)}\n" for old, new in rules))
    return str(path)


def random_model(generator, kind, folder):
    switches = (
        *("byte_fallback", "add_dummy_prefix", "remove_extra_whitespaces", "treat_whitespace_as_suffix"),
        *("split_by_whitespace", "split_digits", "split_by_unicode_script", "allow_whitespace_only_pieces"),
    )
    options = {switch: generator.random() < 0.5 for switch in switches}
    if (name := generator.choice(["identity", "nmt_nfkc", "nfkc_cf", None])) is None:
        rules = generator.sample(sorted(RULES.items()), 5)
        options["normalization_rule_tsv"] = write_rules(rules, folder / "rules.tsv")
    else:
        options["normalization_rule_name"] = name
    model = train_pieces(
        model_type=kind,
        character_coverage=generator.choice([0.98, 1.0]),
        user_defined_symbols=generator.sample(SYMBOLS, generator.randint(0, 5)),
        control_symbols=generator.sample(["<cls>", "zz"], generator.randint(0, 2)),
        **options,
    )
    # The trainer makes none of the following, but models that were edited afterwards have them.
    model.normalizer_spec.escape_whitespaces = generator.random() < 0.85
    for piece in generator.sample(list(model.pieces), generator.choice([0, 200])):
        if piece.type == NORMAL and piece.piece != "▁":
            if generator.random() < 0.2:
                piece.piece += "\U0010fff0"  # Leaves pieces whose parts are missing.
            elif kind == "unigram" and generator.random() < 0.2:
                piece.type = UNUSED
            else:
                piece.score = generator.choice([0.0, -0.0, -1.0, -2.0, 1.0])
    return model


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@seeds(10)
def test_random_options(tmp_path, monkeypatch, kind, seed):
    if seed % 2:
        monkeypatch.setattr(models, "CACHE_SLOTS", 16)
        monkeypatch.setattr(models, "CACHE_OVERFLOW", 600)
    generator = random.Random(f"{kind} {seed}")
    comparison = Comparison(load_tokenizer(saved_pieces(random_model(generator, kind, tmp_path), tmp_path)))
    extra = [*generator.sample([*SYMBOLS, *RULES], 10), "▁", "<s>", "zz", "<unk>", "<0x41>"]
    comparison.check([*PROSE, *extra, *awkward_texts(seed, extra, count=900), *long_words(seed)])


@seeds(4)
def test_unigram_near_ties_in_texts_so_long_that_the_total_is_reset(tmp_path, seed):
    generator, model = random.Random(seed), usual_pieces("unigram")
    for piece in model.pieces:
        # Every way to cut a word scores nearly the same.
        piece.score = -3.7 * len(piece.piece) + generator.gauss(0, 10.0 ** -(1 + seed % 4))
    words = [*" ".join(PROSE).split()[:400], "😀", "-" * 30, "the" * 100]
    texts = [" ".join(generator.choices(words, k=size)) for size in (100, 3000, 20_000)]
    assert 3.7 * len(texts[-1]) > 300_000
    Comparison(load_tokenizer(saved_pieces(model, tmp_path))).check(texts)


def test_a_score_of_zero_beside_one_of_minus_zero(tmp_path):
    model = usual_pieces("bpe")
    model.pieces.add(piece="①②", score=-0.0)
    model.pieces.add(piece="②③", score=0.0)
    model.normalizer_spec.precompiled_charsmap = b""
    Comparison(load_tokenizer(saved_pieces(model, tmp_path))).check(["①②③"])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("GPTSentencePieceTokenizer", {"add_bos": True}),
        ("GPTSentencePieceTokenizer", {"special_tokens": ["<EOD>", "<sep>"]}),
        ("SentencePieceTokenizer", {}),
        ("SentencePieceTokenizer", {"legacy": True, "extra_ids": 12}),
        ("SentencePieceTokenizer", {"legacy": True, "special_tokens": ["<sep", "<sep>"]}),
        ("Llama2Tokenizer", {}),
        ("Llama2Tokenizer", {"legacy": True}),
        ("SPMTokenizer", {}),
        ("Yuan", {}),
    ],
)
@pytest.mark.parametrize("model", ["bpe", "unigram"])
def test_megatron_types(tmp_path, model, kind, options):
    tokenizer = load_tokenizer(saved_pieces(usual_pieces(model), tmp_path), type=kind, **options)
    texts = awkward_texts(0, ["<EOD>", "<eod>", "<sep>", "<s>", "</s>", "<extra_id_1>", "<extra_id_11>"])
    trims = kind == "GPTSentencePieceTokenizer" and "special_tokens" in options
    Comparison(tokenizer).check(texts, by_reference=0.3 if trims else 0)


@pytest.mark.parametrize(
    ("pieces", "reason"),
    [
        ([{"piece": "☃☃", "type": UNUSED}], "unused"),
        ([{"piece": "☃", "type": CONTROL}], "single character"),
        ([{"piece": "☃☃", "score": float("nan")}], "scores"),
        ([{"piece": "☃" * size, "type": USER_DEFINED} for size in range(1, 70)], "start with one another"),
    ],
)
def test_refusals(tmp_path, pieces, reason):
    model = usual_pieces("bpe")
    for piece in pieces:
        model.pieces.add(**piece)
    with pytest.raises(Unsupported, match=reason):
        build_program(load_tokenizer(saved_pieces(model, tmp_path)))


@pytest.mark.parametrize("kind", ["word", "char"])
def test_other_kinds_of_model_are_refused(tmp_path, kind):
    with pytest.raises(Unsupported, match="whole words or of single characters"):
        build_program(load_tokenizer(saved_pieces(train_pieces(model_type=kind), tmp_path)))
