"""Sentence splitting with NLTK's Punkt models, at the boundaries that Megatron's preprocessing finds."""

import hashlib
import io
import json
import re
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

from indexed.errors import FormatError, InputError, MissingDependencyError, MissingFileError, OptionError

# Megatron hands Punkt this many characters at a time, so a sentence also ends at each multiple.
SLICE_CHARS = 1_000_000
DOWNLOAD_SECONDS = 30.0

_MODELS = "tokenizers/punkt_tab/"
_HOW_TO_INSTALL = (
    "Run `python -m nltk.downloader -d FOLDER punkt_tab` on a machine with network access, and set "
    "NLTK_DATA to FOLDER or to a copy of it. The older `punkt` package of pickles is not used."
)


class SentenceSplitter:
    """Cuts texts into sentences. It pickles with its model, so workers need no Punkt files."""

    def __init__(self, parameters: Any, *, keep_newlines: bool = False) -> None:
        self._parameters = parameters
        self.keep_newlines = keep_newlines
        # Taken now, because NLTK adds each word it looks up to these tables.
        self.fingerprint = _fingerprint(parameters)

    def settings(self) -> dict[str, Any]:
        """All that decides the boundaries. NLTK's rules change between its versions."""
        import nltk

        return {"punkt": self.fingerprint, "keep_newlines": self.keep_newlines, "nltk": nltk.__version__}

    def split(self, text: str) -> list[str]:
        """The sentences of `text`, in order."""
        sentences = []
        for start in range(0, len(text), SLICE_CHARS):
            try:
                sentences += self._split_slice(text[start : start + SLICE_CHARS])
            except TimeoutError:
                raise InputError(
                    "NLTK reached its time limit while it split this text into sentences"
                ) from None
        return sentences

    @cached_property
    def _split_slice(self) -> Callable[[str], list[str]]:
        from indexed.text.punkt import choose_split

        return choose_split(self._parameters, keep_newlines=self.keep_newlines)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_split_slice"}


def load_splitter(lang: str = "english", *, keep_newlines: bool = False) -> SentenceSplitter:
    """The splitter for one of Punkt's languages, from NLTK's search path or else from NLTK's download.

    With `keep_newlines`, the white space after a sentence stays at its end.
    """
    try:
        from nltk.tokenize.punkt import load_punkt_params
    except ImportError as error:
        raise MissingDependencyError.of("nltk", "Sentence splitting") from error
    if not re.fullmatch(r"[\w-]+", lang):
        raise OptionError(f"`lang={lang!r}` is not a language name: give one such as 'english' or 'german'")

    folder = _find(f"{_MODELS}{lang}/")
    if folder is None and _find(_MODELS) is None:
        failure = _download()
        if _find(_MODELS) is None:
            import nltk

            raise MissingFileError(
                f"Sentence splitting needs NLTK's punkt_tab data. NLTK found none that it can use in "
                f"{nltk.data.path}, and its download failed ({failure}). {_HOW_TO_INSTALL}"
            )
        folder = _find(f"{_MODELS}{lang}/")
    if folder is None:
        raise OptionError(
            f"`lang={lang!r}` has no Punkt model in {_find(_MODELS)}. Languages go by their English names "
            f"in lower case, such as 'english' or 'german'. If that copy is incomplete: {_HOW_TO_INSTALL}"
        )
    try:
        parameters = load_punkt_params(folder)
    except (LookupError, OSError, ValueError) as error:
        raise FormatError(
            f"The Punkt model in {folder} cannot be read ({error}). {_HOW_TO_INSTALL}"
        ) from error
    return SentenceSplitter(parameters, keep_newlines=keep_newlines)


def _find(resource: str) -> Any:
    import nltk

    try:
        return nltk.data.find(resource)
    except LookupError:
        return None


def _download() -> str:
    """Has NLTK fetch the models, and returns the reason to give if they are still missing."""
    import nltk

    reasons = []

    def fetch() -> None:
        try:
            nltk.download("punkt_tab", quiet=True, raise_on_error=True, print_error_to=io.StringIO())
            reasons.append("it left no usable files")
        except Exception as error:
            reasons.append(str(error))

    # NLTK takes no time limit, and a network that drops packets would hold it for minutes.
    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(DOWNLOAD_SECONDS)
    return reasons[0] if reasons else f"not finished after {DOWNLOAD_SECONDS:g} s"


def _fingerprint(parameters: Any) -> str:
    tables = [
        parameters.abbrev_types,
        parameters.collocations,
        parameters.sent_starters,
        [entry for entry in parameters.ortho_context.items() if entry[1]],
    ]
    return hashlib.sha256(json.dumps([sorted(table) for table in tables]).encode()).hexdigest()
