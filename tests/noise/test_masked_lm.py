from dataclasses import astuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from megatron.core.datasets.bert_dataset import BERTMaskedWordPieceDataset
from megatron.core.datasets.t5_dataset import T5MaskedWordPieceDataset

from indexed.errors import TokenizerError
from indexed.noise.masked_lm import Masking, Vocabulary, corrupt
from indexed.noise.masked_lm_examples import t5_example
from indexed.rng.twister import borrowed, mt19937

SPELLINGS = {value: "##a" if value % 3 == 0 else "a" for value in reversed(range(21))}
VOCABULARY = Vocabulary.of(SPELLINGS, mask=4, cls_id=1, sep_id=2)
CONFIG_NAMES = (
    "probability max_ngram do_full_word use_longer_ngrams use_geometric_distribution do_permutation"
)


def megatron_masking(style, masking, tokens, target, generator):
    kind = BERTMaskedWordPieceDataset if style == "bert" else T5MaskedWordPieceDataset
    options = {
        f"masking_{name}": value for name, value in zip(CONFIG_NAMES.split(), astuple(masking), strict=True)
    }
    tokenizer = SimpleNamespace(cls=1, sep=2, mask=4, inv_vocab=SPELLINGS)
    host = SimpleNamespace(
        config=SimpleNamespace(tokenizer=tokenizer, **options), token_lookup=list(SPELLINGS)
    )
    host._get_token_mask = partial(kind._get_token_mask, host)
    return kind._create_masked_lm_predictions(host, tokens.tolist(), target, generator)


@pytest.mark.parametrize("style", ["bert", "t5"])
def test_results_and_generators_end_as_in_megatron(style):
    for case in range(400):
        rng = np.random.default_rng(case)
        whole, longer, geometric, permute = (rng.random(4) < 0.5).tolist()
        probability = float(rng.choice([0.15, 0.5, 0.95]))
        masking = Masking(
            probability, int(rng.integers(1, 12)), whole, longer, geometric, permute and not geometric
        )
        tokens, target = rng.integers(0, 21, rng.integers(0, 80)), int(rng.integers(2, 100))
        theirs, ours, other = (np.random.RandomState(seed) for seed in (case, case, case + 1))
        np.random.seed(case + 1)
        expected = megatron_masking(style, masking, tokens, target, theirs)
        with borrowed(ours) as stream, borrowed(other) as second:
            options = {"max_predictions": probability * target, "style": style, "permutation_stream": second}
            found = corrupt(tokens, VOCABULARY, masking, stream, **options)
        assert expected == (
            found.tokens.tolist(),
            found.positions.tolist(),
            tokens[found.positions].tolist(),
            VOCABULARY.boundaries(tokens).tolist(),
            [(span.tolist(), tokens[span].tolist()) for span in found.spans()],
        )
        assert (ours.random(), other.random()) == (theirs.random(), np.random.random())


def test_a_probability_of_zero_masks_and_draws_nothing():
    stream = mt19937(0)
    found = corrupt(np.arange(20), VOCABULARY, Masking(0), stream, max_predictions=5)
    assert (found.tokens.tolist(), found.spans(), stream.used) == (list(range(20)), [], 0)


@pytest.mark.parametrize("unknown", [-1, 21])
def test_an_id_outside_the_vocabulary_is_named(unknown):
    with pytest.raises(TokenizerError, match=f"id {unknown} .* another tokenizer"):
        corrupt(np.array([5, unknown]), VOCABULARY, Masking(), mt19937(0), max_predictions=1)


@pytest.mark.parametrize(("sentinels", "room"), [(3, 100), (50, 12)])
def test_t5_spans_without_room_stay_in_the_text(sentinels, room):
    limits = {"sentinels": np.arange(100, 100 + sentinels), "decoder_length": room}
    for seed in range(30):
        text = np.random.default_rng(seed).integers(5, 21, 90)
        encoder, decoder, _ = t5_example([text], 90, VOCABULARY, Masking(0.4), mt19937(seed), **limits)
        spans = {span[0]: span[1:] for span in np.split(decoder, np.flatnonzero(decoder >= 100))[1:]}
        assert 0 < len(decoder) < room
        assert [token for value in encoder for token in spans.get(value, [value])] == text.tolist()
