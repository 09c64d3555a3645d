"""Yuan-2.0's use of fill-in-the-middle: its sentinels, and one generator that lives across samples."""

from functools import partial
from typing import Any

import numpy as np

from indexed.errors import OptionError, TokenizerError
from indexed.noise.fim import FillInTheMiddle
from indexed.samples.gpt_fim import check_rate


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text)["input_ids"]


class YuanFIM:
    """`tokenizer` is one from transformers."""

    def __init__(self, tokenizer: Any, *, rate: float, spm_rate: float) -> None:
        check_rate("fim_rate", rate)
        check_rate("fim_spm_rate", spm_rate)
        if not callable(tokenizer):
            raise OptionError(f"fim_rate={rate} needs tokenizer=, one from transformers, not {tokenizer!r}")
        encode = partial(_encode, tokenizer)
        names = ("<FIM_PREFIX>", "<FIM_MIDDLE>", "<FIM_SUFFIX>", "<pad>")
        prefix, middle, suffix, self._pad = ids = [encode(name)[0] for name in names]
        if len(set(ids)) < len(ids):
            raise TokenizerError(
                f"fim_rate needs a token for each of {', '.join(names)}, but they start with the ids {ids}: "
                "add them to the tokenizer, and turn off its BOS"
            )
        self._rule = FillInTheMiddle(
            encode=encode,
            decode=tokenizer.decode,
            prefix=prefix,
            middle=middle,
            suffix=suffix,
            eod=tokenizer.eos_token_id,
            rate=rate,
            spm_rate=spm_rate,
        )

    def apply(self, window: np.ndarray, rng: np.random.RandomState) -> None:
        """Rearrange in place, trimming or padding to the same length."""
        changed = self._rule(window, rng)[: len(window)]
        window[: len(changed)], window[len(changed) :] = changed, self._pad
