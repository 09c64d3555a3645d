"""Punkt's sentence boundaries, found several times faster than by NLTK alone.

An ordinary word with a period always ends a sentence. NLTK decides every other candidate boundary, but
its answer depends only on a few traits of the tokens there, so it is asked once for each combination.
"""

import copy
import random
import re
from collections.abc import Callable, Iterator, Sized
from typing import Any

from nltk.tokenize.punkt import PunktLanguageVars, PunktSentenceTokenizer, PunktToken

# Each of the three memos holds at most this many keys, none of them longer than MEMO_KEY_LENGTH.
MEMO_ENTRIES = 1 << 17
MEMO_KEY_LENGTH = 48

# White space to `re` but not to `regex`, the engine of newer NLTK releases.
_DISPUTED_SPACES = "\x1c\x1d\x1e\x1f"
_NUMBER = "##number##"


class _SpaceKeepingVars(PunktLanguageVars):
    _period_context_fmt = r"\S*%(SentEndChars)s\s*(?=(?P<after_tok>%(NonWord)s|(?P<next_tok>\S+)))"


class _WordByWordVars(PunktLanguageVars):
    """Finds the same matches, but tries each run of non-spaces once and not each of its suffixes."""

    _period_context_fmt = rf"(?<!\S){_SpaceKeepingVars._period_context_fmt}"


class _WordCases(dict[str, int]):
    """Stands in for NLTK's defaultdict, which grows by each unknown word that is looked up."""

    def __missing__(self, word: str) -> int:
        return 0


class _Memo(dict[str, Any]):
    """A bounded table of a function's results. A hit costs no more than a dict look-up."""

    def __init__(self, compute: Callable[[str], Any]) -> None:
        self._compute = compute

    def __missing__(self, key: str) -> Any:
        return _remember(self, key, self._compute(key))


def _remember(memo: dict[Any, Any], key: Sized, value: Any) -> Any:
    if len(key) <= MEMO_KEY_LENGTH:
        if len(memo) >= MEMO_ENTRIES:
            memo.clear()
        memo[key] = value
    return value


def plain_punkt(parameters: Any, *, keep_newlines: bool) -> PunktSentenceTokenizer:
    """NLTK's tokenizer, set up as Megatron does."""
    parameters = copy.copy(parameters)
    parameters.ortho_context = _WordCases(parameters.ortho_context)
    language = _SpaceKeepingVars() if keep_newlines else PunktLanguageVars()
    return PunktSentenceTokenizer(parameters, lang_vars=language)


class FastPunkt:
    """Gives the sentences that `plain_punkt` gives. It leans on NLTK's internals: see `choose_split`."""

    def __init__(self, parameters: Any, *, keep_newlines: bool) -> None:
        self._plain = plain_punkt(parameters, keep_newlines=keep_newlines)
        if keep_newlines:
            self._plain._lang_vars = _WordByWordVars()
        self._parameters = parameters
        self._paired_words = {_NUMBER}.union(*parameters.collocations)
        self._doubtful_words = parameters.abbrev_types | {pair[0] for pair in parameters.collocations}

        # NLTK's own patterns run much faster on `re` than under its time limit on `regex`.
        language = _SpaceKeepingVars()  # Unlike its base class, it takes new attributes.
        self._tokens = re.compile(language._word_tokenizer_re().pattern, re.VERBOSE).findall
        language.re_boundary_realignment = re.compile(language.re_boundary_realignment.pattern, re.MULTILINE)
        self._attach_closers = PunktSentenceTokenizer(lang_vars=language)._realign_boundaries

        # Group 1 ends the candidate's context; group 2 is where a new sentence would begin.
        # The look-behind tries each run of non-spaces once, where NLTK tries each of its suffixes.
        mark = language._re_non_word_chars
        self._candidates = re.compile(
            rf"(?<!\S)\S*[.?!]\s*(?=(()(?:{mark}|\S+)))"
            if keep_newlines
            else rf"[.?!](?=((?:(?={mark})|\s+(?=\S))()(?:(?<!\s).|\S+)))"
        ).finditer

        self._traits = _Memo(self._token_traits)
        self._answers: dict[tuple[str, ...], bool] = {}
        self._ends_sentence = _Memo(self._decide)

    def split(self, text: str) -> list[str]:
        if any(space in text for space in _DISPUTED_SPACES):
            return self._plain.tokenize(text)
        # Only ASCII white space starts a new word for Punkt, and not as the text's first character.
        blanked = text
        for space in "\t\n\v\f\r":
            blanked = blanked.replace(space, " ")
        ends_sentence = self._ends_sentence
        spans = []
        word_start = len(text)
        stop = len(text.rstrip())
        # Within a word only the last candidate counts, and one that opens the word: so go backwards.
        for candidate in reversed(list(self._candidates(text))):
            position = candidate.start()
            if position < word_start:
                word_start = blanked.rfind(" ", 1, position) + 1
            elif position > word_start:
                continue
            if ends_sentence[text[word_start : candidate.end(1)]]:
                spans.append(slice(candidate.start(2), stop))
                stop = candidate.end()
        spans.append(slice(0, stop))
        return [text[span] for span in self._attach_closers(text, reversed(spans))]

    def _decide(self, context: str) -> bool:
        # No token crosses a line end. Two spaces have that effect; one could be part of ". . ."
        tokens = self._tokens(context.replace("\n", "  "))
        # Punkt's rules look only forwards from a mark, so what precedes the first one has no say.
        skipped = 0
        while skipped < len(tokens) - 1 and tokens[skipped][-1] not in ".?!":
            skipped += 1
        if skipped < len(tokens) - 1 and self._is_full_stop(tokens[skipped]):
            return True
        traits = tuple(map(self._traits.__getitem__, tokens[skipped:]))
        answer = self._answers.get(traits)
        if answer is None:
            answer = _remember(self._answers, traits, self._plain.text_contains_sentbreak(context))
        return answer

    def _is_full_stop(self, token: str) -> bool:
        """Whether this is an ordinary word with a period, which ends a sentence whatever follows it."""
        word = token[:-1].lower()
        return len(token) > 2 and token[-1] == "." and word.isalpha() and word not in self._doubtful_words

    def _token_traits(self, token: str) -> str:
        """A label that two tokens share only if Punkt cannot tell them apart."""
        if len(token) <= 2:  # Initials and punctuation have rules of their own.
            return token
        first = token[0]
        word = token.lower() if first.isalpha() else PunktToken(token).type
        label = f"{first.isupper():d}{first.islower():d} {self._word_traits(word)}"
        if token[-1] != ".":
            return label
        stem = token[:-1].lower()
        abbreviations = self._parameters.abbrev_types
        abbreviated = stem in abbreviations or stem.rpartition("-")[2] in abbreviations
        return f"{label} {abbreviated:d}{stem[-1] == '.':d} {self._word_traits(word.removesuffix('.'))}"

    def _word_traits(self, word: str) -> str:
        if word in self._paired_words:
            return f"={word}"
        return f"{word in self._parameters.sent_starters:d}{self._parameters.ortho_context.get(word, 0)}"


def choose_split(parameters: Any, *, keep_newlines: bool) -> Callable[[str], list[str]]:
    """The fast split if it agrees with the installed NLTK on some awkward texts, and else NLTK's own."""
    plain = plain_punkt(parameters, keep_newlines=keep_newlines)
    try:
        fast = FastPunkt(parameters, keep_newlines=keep_newlines)
        agrees = all(fast.split(text) == plain.tokenize(text) for text in _probe_texts(parameters))
    except (AttributeError, TypeError, re.error):
        agrees = False
    return fast.split if agrees else plain.tokenize


def _probe_texts(parameters: Any) -> Iterator[str]:
    words = ["", "J", "b", "12", "3.5", "Zebra", "zebra", "Été", "(so", "x-ray", "--", "“Oh"]
    words += sorted(parameters.abbrev_types)[:4]
    words += [word.title() for word in sorted(parameters.sent_starters)[:4]]
    words += [". ".join(pair).replace(_NUMBER, "7") for pair in sorted(parameters.collocations)[:3]]
    endings = ["", ".", ".", ".", ".", "?", "!!", "...", '."', ".)", ".”", ".,", "。"]
    gaps = [" ", " ", " ", "", "\n", "\n\n", "\t", "\xa0"]
    choose = random.Random(0).choice
    for _ in range(60):
        yield "".join(choose(gaps) + choose(words) + choose(endings) for _ in range(8))
