"""A small Punkt model for tests, with entries for each of Punkt's rules."""

from pathlib import Path

ABBREVIATIONS = ["dr", "mr", "mrs", "etc", "e.g", "i.e", "u.s", "vs", "inc", "no", "p", "v", "ü"]
COLLOCATIONS = [("##number##", "may"), ("j", "bach"), ("st", "louis"), ("no", "##number##"), ("b", "a")]
SENTENCE_STARTERS = ["the", "however", "he", "it", "i"]
# Where a word was seen. Capitalised: 2 first in a sentence, 4 inside, 8 unsure. Lower case: 16, 32, 64.
CASES_SEEN = {"the": 46, "then": 34, "dog": 32, "smith": 4, "iphone": 16, "may": 38, "a": 50, "he": 34}


def write_punkt_data(folder):
    """Writes an "english" model in punkt_tab's layout, and returns `folder`, the value for NLTK_DATA."""
    tables = {
        "abbrev_types.txt": ABBREVIATIONS,
        "collocations.tab": ["\t".join(pair) for pair in COLLOCATIONS],
        "sent_starters.txt": SENTENCE_STARTERS,
        "ortho_context.tab": [f"{word}\t{flags}" for word, flags in CASES_SEEN.items()],
    }
    model = Path(folder)
    # NLTK refuses data that other accounts could rewrite, so the modes must not depend on the umask.
    model.mkdir(mode=0o755, parents=True, exist_ok=True)
    for name in ["tokenizers", "punkt_tab", "english"]:
        model /= name
        model.mkdir(mode=0o755, exist_ok=True)
    for name, lines in tables.items():
        (model / name).write_text("\n".join(lines), encoding="utf-8")
        (model / name).chmod(0o644)
    return folder
