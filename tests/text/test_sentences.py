import pickle
import random
import re
import string
import subprocess
import sys
import threading
from pydoc_data.topics import topics
from unittest.mock import Mock

import nltk
import pytest
from nltk.tokenize.punkt import PunktLanguageVars, PunktSentenceTokenizer, PunktTokenizer

from indexed.errors import FormatError, InputError, MissingDependencyError, MissingFileError, OptionError
from indexed.text import punkt, sentences
from indexed.text.sentences import load_splitter
from tests.punkt import ABBREVIATIONS, CASES_SEEN, SENTENCE_STARTERS, write_punkt_data

both_modes = pytest.mark.parametrize("keep_newlines", [False, True])

SPACES = [chr(code) for code in range(0x3001) if chr(code).isspace()]
WORDS = [*ABBREVIATIONS, *CASES_SEEN, *SENTENCE_STARTERS, "j", "bach", "st", "louis", "b", "zebra", "ex-dr"]
WORDS += ["", "7", "1999", "3.14", "1,000", ".5", "-2", "12th", "٣٤٥", "²", "_", "οδος", "İz", "ǅa", "中文字"]
MARKS = [*string.punctuation, *"‘’“”«»…。", "--", "...", ". . .", ".\xa0.", "##number##", "\ud800", "\0"]


class KeepSpaces(PunktLanguageVars):
    _period_context_fmt = "".join(
        [r"\S*", "%(SentEndChars)s", r"\s*", r"(?=(?P<after_tok>%(NonWord)s|(?P<next_tok>\S+)))"]
    )


def oracle(keep_newlines, lang="english"):
    model = PunktTokenizer(lang)
    return (
        PunktSentenceTokenizer(model._params, lang_vars=KeepSpaces()) if keep_newlines else model
    ).tokenize


def fast_split(keep_newlines):
    """The fast path itself, so that a fall-back to NLTK cannot hide a fault in it."""
    return punkt.FastPunkt(PunktTokenizer()._params, keep_newlines=keep_newlines).split


def wordy_text(rng):
    parts = []
    for _ in range(rng.randrange(10)):
        parts += [
            rng.choice([" ", " ", " ", " ", "", "\n", "\r\n\r\n", "\xa0", "\t", "\u2003 "]),
            rng.choice(MARKS) * (rng.random() < 0.1),
            rng.choice([str.lower, str.title, str.upper])(rng.choice(WORDS)),
            rng.choice(["", ".", ".", ".", ".", ".", "?", "!", "..."]),
            rng.choice(MARKS) * (rng.random() < 0.2),
        ]
    return "".join(parts)


def noisy_text(rng):
    alphabet = [".", ".", " ", *rng.sample('?!\n\xa0")aB1-,', 4), rng.choice(SPACES), rng.choice(MARKS)]
    return "".join(rng.choices(alphabet, k=rng.randrange(20)))


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    folder = write_punkt_data(tmp_path / "data")
    monkeypatch.setattr(nltk.data, "path", [str(folder)])
    monkeypatch.setattr(nltk, "download", lambda *args, **kwargs: pytest.fail("unexpected download"))
    return folder


@pytest.fixture
def empty_data(tmp_path, monkeypatch):
    folder = tmp_path / "empty"
    folder.mkdir(mode=0o755)
    monkeypatch.setattr(nltk.data, "path", [str(folder)])
    return folder


def test_an_example_in_both_modes():
    text = 'Dr. Smith met J. Bach.\n\n"Really?" He left. '
    assert load_splitter().split(text) == ["Dr. Smith met J. Bach.", '"Really?"', "He left."]
    assert load_splitter(keep_newlines=True).split("One came.\n\nTwo left.\n") == [
        "One came.\n\n",
        "Two left.",
    ]
    assert load_splitter().split("") == load_splitter().split(" \n") == []


@both_modes
@pytest.mark.parametrize("generate", [wordy_text, noisy_text])
def test_generated_texts_split_as_in_nltk(keep_newlines, generate):
    rng, split, expected = random.Random(1), fast_split(keep_newlines), oracle(keep_newlines)
    for _ in range(6000):
        text = generate(rng)
        assert split(text) == expected(text), ascii(text)


@both_modes
def test_prose_splits_as_in_nltk(keep_newlines):
    split, expected = load_splitter(keep_newlines=keep_newlines).split, oracle(keep_newlines)
    for text in topics.values():
        assert split(text[:3000]) == expected(text[:3000])


def test_nltk_and_re_agree_on_white_space_apart_from_the_disputed_characters():
    characters = "".join(map(chr, range(sys.maxunicode + 1)))
    engine = PunktLanguageVars().period_context_re()
    probe = "".join(f".{character}x" for character in characters[:0x3100])
    spaces = {probe[match.end()] for match in engine.finditer(probe) if match["next_tok"]}
    assert spaces | set(punkt._DISPUTED_SPACES) == set(re.findall(r"\s", characters))


def test_a_sentence_ends_at_each_million_characters():
    text = "word " * 199_999 + "straddling it. Last"
    assert load_splitter().split(text) == [text[:1_000_000], "dling it.", "Last"]


def test_a_long_word_beside_a_disputed_space_is_no_obstacle():
    rest = "a" * 200_000 + "\x1c end"
    assert load_splitter(keep_newlines=True).split(f"Look. {rest}") == ["Look. ", rest]


def test_nltks_time_limit_is_the_fault_of_the_text():
    splitter = load_splitter()
    splitter._split_slice = Mock(side_effect=TimeoutError)
    with pytest.raises(InputError, match="time limit"):
        splitter.split("Any text.")


@both_modes
def test_a_long_run_without_spaces_is_no_obstacle(keep_newlines):
    run = "ab" * 400_000
    first = "Look. " if keep_newlines else "Look."
    assert load_splitter(keep_newlines=keep_newlines).split(f"Look. {run} end") == [first, f"{run} end"]


@both_modes
def test_the_installed_nltk_gets_the_fast_path(keep_newlines):
    split = punkt.choose_split(PunktTokenizer()._params, keep_newlines=keep_newlines)
    assert isinstance(split.__self__, punkt.FastPunkt)


def test_an_nltk_with_other_rules_is_followed(monkeypatch):
    monkeypatch.setattr(PunktLanguageVars, "sent_end_chars", (".", "?", "!", "。"))
    assert load_splitter().split("One。 Two") == ["One。", "Two"]


def test_an_nltk_with_other_internals_is_followed(monkeypatch):
    monkeypatch.delattr(PunktSentenceTokenizer, "_realign_boundaries")
    monkeypatch.setattr(PunktSentenceTokenizer, "tokenize", lambda self, text: text.split("|"))
    assert load_splitter().split("One|Two") == ["One", "Two"]


def test_memory_is_bounded_and_forgetting_changes_nothing(monkeypatch):
    monkeypatch.setattr(punkt, "MEMO_ENTRIES", 20)
    rng, split, expected = random.Random(2), fast_split(False), oracle(False)
    for text in [*(wordy_text(rng) for _ in range(300)), "a," * 100 + "(b)" * 100 + ". End"]:
        assert split(text) == expected(text)
    fast = split.__self__
    for memo in [fast._traits, fast._answers, fast._ends_sentence]:
        assert 0 < len(memo) <= 20
        assert max(map(len, memo)) <= punkt.MEMO_KEY_LENGTH
    assert fast._plain._params.ortho_context == CASES_SEEN


def test_a_used_splitter_works_in_a_fresh_process_without_the_data():
    splitter = load_splitter(keep_newlines=True)
    expected = splitter.split("Dr. Smith came.\nHe left.")
    program = (
        "import pickle, sys, indexed.text.sentences\n"
        "print('nltk' in sys.modules)\n"
        "splitter = pickle.load(sys.stdin.buffer)\n"
        r"print(splitter.split('Dr. Smith came.\nHe left.'), splitter.fingerprint)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(splitter))
    assert output.decode().splitlines() == ["False", f"{expected} {splitter.fingerprint}"]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("abbrev_types.txt", "new"),
        ("sent_starters.txt", "new"),
        ("collocations.tab", "new\tpair"),
        ("ortho_context.tab", "new\t2"),
    ],
)
def test_the_fingerprint_follows_each_table_but_not_its_order(data, name, line):
    table = data / "tokenizers/punkt_tab/english" / name
    before, lines = load_splitter().fingerprint, table.read_text("utf-8").splitlines()
    table.write_text("\n".join(reversed(lines)), "utf-8")
    assert load_splitter().fingerprint == before
    table.write_text("\n".join([*lines, line]), "utf-8")
    assert load_splitter().fingerprint != before


@pytest.mark.parametrize("lang", ["klingon", "en", "", "../english"])
def test_an_unknown_language_is_named(lang):
    with pytest.raises(OptionError, match=f"{re.escape(repr(lang))}.*'english'"):
        load_splitter(lang)


def test_missing_data_is_downloaded(empty_data, monkeypatch):
    monkeypatch.setattr(nltk, "download", lambda name, **options: write_punkt_data(empty_data))
    assert load_splitter().split("Dr. Smith came. He left.") == ["Dr. Smith came.", "He left."]


def test_a_failed_download_says_what_to_do(empty_data, monkeypatch):
    def refuse(name, **options):
        raise ValueError(f"no route to {name}")

    monkeypatch.setattr(nltk, "download", refuse)
    with pytest.raises(MissingFileError, match=r"no route to punkt_tab.*nltk\.downloader.*NLTK_DATA"):
        load_splitter()


def test_a_stalled_download_is_given_up(empty_data, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(nltk, "download", lambda name, **options: release.wait(60))
    monkeypatch.setattr(sentences, "DOWNLOAD_SECONDS", 0.05)
    with pytest.raises(MissingFileError, match="not finished after"):
        load_splitter()
    release.set()


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("cut")])
def test_a_damaged_model_is_named(data, damage):
    damage(data / "tokenizers/punkt_tab/english/ortho_context.tab")
    with pytest.raises(FormatError, match=r"english.*cannot be read"):
        load_splitter()


def test_missing_nltk_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nltk.tokenize.punkt", None)
    with pytest.raises(MissingDependencyError, match="pip install nltk"):
        load_splitter()
