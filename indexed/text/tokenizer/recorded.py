"""Loads the tokenizer that a manifest describes."""

from typing import Any

from indexed.errors import IndexedError, TokenizerError
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.builders import Options, yuan_of_0_1_0
from indexed.text.tokenizer.load import build, load_tokenizer
from indexed.tokenizer_identity import TokenizerIdentity

# Arguments that change what is put around a text, or add tokens, but leave the vocabulary's ids alone.
_FRAMING = ("add_bos", "add_special_tokens", "eod", "special_tokens", "legacy", "special_tokens_as_text")


def _load_like(recorded: TokenizerIdentity, arguments: dict[str, Any]) -> Tokenizer:
    """The tokenizer of these arguments. If its rule has since been corrected, the one that was recorded."""
    tokenizer = load_tokenizer(**arguments)
    if arguments.get("type") != "Yuan" or not tokenizer.describe().differs_from(recorded):
        return tokenizer
    options = dict(arguments)
    rest = {name: options.pop(name, None) for name in ("type", "add_bos", "eod")}
    return build(yuan_of_0_1_0, Options(**options), **rest)


def reload_tokenizer(identity: TokenizerIdentity) -> Tokenizer:
    """The tokenizer of this identity. An error, never a guess, if that very one cannot be had."""
    made_with = f"the data was made with the tokenizer {identity.name!r}"
    if identity.arguments is None or identity.hash is None:
        raise TokenizerError("no manifest says how to load the data's tokenizer: give `tokenizer`")
    # A data file must never get code run.
    arguments: dict[str, Any] = identity.arguments | {"trust_remote_code": False}
    try:
        tokenizer = _load_like(identity, arguments)
    except (IndexedError, OSError, TypeError) as error:
        raise TokenizerError(f"{made_with}, which does not load here ({error}): give `tokenizer`") from None
    if tokenizer.describe().differs_from(identity):
        raise TokenizerError(f"{made_with}, which has changed since: give `tokenizer` to use it all the same")
    return tokenizer


def contradicts(tokenizer: Tokenizer, recorded: TokenizerIdentity) -> bool:
    """Whether `tokenizer` cannot have made the data, even with the options that the data was made with.

    Training may add sentinels or leave out the BOS. That changes the hash, but not what the ids mean.
    """
    given = tokenizer.describe()
    if not given.differs_from(recorded):
        return False
    if given.arguments is None or recorded.arguments is None:
        return True
    arguments = {name: value for name, value in given.arguments.items() if name not in _FRAMING}
    arguments |= {name: value for name, value in recorded.arguments.items() if name in _FRAMING}
    try:
        return _load_like(recorded, arguments).describe().differs_from(recorded)
    except (IndexedError, OSError, TypeError):
        return True
