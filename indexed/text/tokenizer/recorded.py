"""Loads the tokenizer that a manifest describes."""

from typing import Any

from indexed.errors import IndexedError, TokenizerError
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.load import load_tokenizer


def look_different(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Whether two `identity()`s seem to have other vocabularies.

    The hash alone cannot tell: options and added tokens change it too, as does Megatron's type.
    """
    differs = {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
    return {"hash", "name"} <= differs and ("vocab_size" in differs or "type" not in differs)


def reload_tokenizer(identity: dict[str, Any], flag: str = "--tokenizer") -> Tokenizer:
    """The tokenizer of this `identity()`. An error, never a guess, if that very one cannot be had."""
    made_with = f"the data was made with the tokenizer {identity.get('name')!r}"
    if not isinstance(arguments := identity.get("arguments"), dict):
        raise TokenizerError(f"no manifest says how to load the data's tokenizer: give {flag}")
    arguments = dict(arguments)
    arguments["trust_remote_code"] = False  # A data file must never get code run.
    try:
        tokenizer = load_tokenizer(**arguments)
    except (IndexedError, OSError, TypeError) as error:
        raise TokenizerError(f"{made_with}, which does not load here ({error}): give {flag}") from None
    if tokenizer.identity()["hash"] != identity.get("hash"):
        raise TokenizerError(f"{made_with}, which has changed since: give {flag} to use it all the same")
    return tokenizer
