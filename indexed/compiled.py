"""The decorator for sequential loops. Import a module that uses it only where a kernel is called.

numba renews a kernel's cache when its own file changes, so a kernel calls only kernels of that file.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import xxhash
from numba.core.caching import IndexDataCacheFile


class _FilesByKey:
    """Gives each compiled version of a kernel cache files of its own.

    numba numbers them in order of arrival. Ranks that compile at once, for other dtypes or CPUs or
    after an upgrade, could thus leave one version's code under another's key.
    """

    def __init__(self, name: str, shared: Any) -> None:
        self._name, self._folder, self._stamp = name, shared._cache_path, shared._source_stamp

    def _files(self, key: Any) -> Any:
        digest = xxhash.xxh3_128_hexdigest(repr((key, self._stamp, numba.__version__)).encode())
        return IndexDataCacheFile(self._folder, f"{self._name}.{digest}", self._stamp)

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            return self._files(key).load(key)

    def save(self, key: Any, code: Any) -> None:
        with suppress(OSError):  # A full disk costs only time.
            self._files(key).save(key, code)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        compiled = numba.njit(cache=True, nogil=True)(function)
        cache = compiled._cache
        cache._cache_file = _FilesByKey(cache._impl.filename_base, cache._cache_file)
    except (RuntimeError, AttributeError):  # No folder is writable, or numba's cache is laid out anew.
        return numba.njit(nogil=True)(function)
    return compiled
