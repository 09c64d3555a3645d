"""Loads the tokenizer that a manifest describes."""

from typing import Any

from indexed.errors import IndexedError, TokenizerError
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.load import load_tokenizer


def reload_tokenizer(identity: dict[str, Any]) -> Tokenizer:
    """The tokenizer of this `identity()`. An error, never a guess, if that very one cannot be had."""
    made_with = f"the data was made with the tokenizer {identity.get('name')!r}"
    if not isinstance(arguments := identity.get("arguments"), dict):
        raise TokenizerError("no manifest says how to load the data's tokenizer: give --tokenizer")
    arguments = dict(arguments)
    arguments["trust_remote_code"] = False  # A data file must never get code run.
    try:
        tokenizer = load_tokenizer(**arguments)
    except (IndexedError, OSError, TypeError) as error:
        raise TokenizerError(f"{made_with}, which does not load here ({error}): give --tokenizer") from None
    if tokenizer.identity()["hash"] != identity.get("hash"):
        raise TokenizerError(f"{made_with}, which has changed since: give --tokenizer to use it all the same")
    return tokenizer
