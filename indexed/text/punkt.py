"""Punkt's sentence boundaries."""

from collections.abc import Callable
from typing import Any

from nltk.tokenize.punkt import PunktLanguageVars, PunktSentenceTokenizer


class _SpaceKeepingVars(PunktLanguageVars):
    _period_context_fmt = r"\S*%(SentEndChars)s\s*(?=(?P<after_tok>%(NonWord)s|(?P<next_tok>\S+)))"


def choose_split(parameters: Any, *, keep_newlines: bool) -> Callable[[str], list[str]]:
    return PunktSentenceTokenizer(
        parameters, lang_vars=_SpaceKeepingVars() if keep_newlines else None
    ).tokenize
