"""Every code point, with each current tokenizer, against its reference library. Nothing is timed."""

import json
import sys
from collections.abc import Iterator

from benchmarks.harness import Row, Setting
from benchmarks.published import chosen
from benchmarks.tokenizers import check, warm_job

# First and last, after a letter, a space and itself, and before a digit, a mark and a contraction.
CONTEXTS = "{0}a{0}1 {0}{0}\u0301e{0}'s\n{0}"
# Unicode has no characters here but for private use, so these share their texts and get one context.
EMPTY_PLANES = (range(0x34000, 0xE0000), range(0xE1000, sys.maxunicode + 1))
CODE_POINTS = sys.maxunicode + 1 - 0x800  # Surrogates are no text.


def _texts() -> Iterator[str]:
    for codes in (range(0xD800), range(0xE000, 0x34000), range(0xE0000, 0xE1000)):
        yield from (CONTEXTS.format(chr(code)) for code in codes)
    for codes in EMPTY_PLANES:
        yield from ("a".join(map(chr, codes[start : start + 64])) for start in range(0, len(codes), 64))


def rows(setting: Setting) -> Iterator[Row]:
    corpus, prefix = setting.scratch / "code_points.jsonl", setting.scratch / "ours"
    texts = list(_texts())
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for published, path in chosen(setting):
        warm_job(published, path, corpus, prefix)()
        checked = check(published, path, corpus, prefix)
        result = f"{len(checked.wrong_lines)} of {checked.texts:,} texts differ"
        if checked.wrong_lines:
            result += f", such as {texts[checked.wrong_lines[0] - 1][:20]!a}"
        job = f"{published.name}, on all {CODE_POINTS:,} code points"
        yield Row(job, f"`{published.library}`", "kernels", result, "0", not checked.wrong_lines)
