"""The manifest and loss mask beside a dataset. Losing one must not keep anyone from seeing the tokens."""

import warnings

from indexed.errors import FormatError, IndexedWarning, MissingFileError
from indexed.format.index import Index
from indexed.format.manifest import Manifest, manifest_of
from indexed.format.masks import find_mask
from indexed.format.paths import MASK_SUFFIX


def holds_ids(index: Index) -> bool:
    """A loss mask does not, though its manifest names a tokenizer."""
    return index.token_type.kind in "iu" and not index.prefix.endswith(MASK_SUFFIX)


def manifest_and_mask(index: Index) -> tuple[Manifest | None, Index | None]:
    """The manifest and the loss mask, with a warning in place of an error."""
    manifest = mask = None
    try:
        manifest = manifest_of(index)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", IndexedWarning)  # It would tell of a stale manifest again.
            mask = find_mask(index)
    except (FormatError, MissingFileError) as error:
        warnings.warn(str(error), IndexedWarning, stacklevel=2)
    return manifest, mask
