"""The decorator for sequential loops. Import a module that uses it only where a kernel is called.

numba renews a kernel's cache when its own file changes, so a kernel calls only kernels of that file.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import xxhash
from numba.extending import intrinsic


class _FilesByKey:
    """Gives each compiled version of a kernel cache files of its own.

    numba numbers them in order of arrival. Ranks that compile at once, for other dtypes or CPUs or
    after an upgrade, could thus leave one version's code under another's key.
    """

    def __init__(self, name: str, shared: Any) -> None:
        from numba.core.caching import IndexDataCacheFile  # Private to numba, like the attributes below.

        self._name, self._folder, self._stamp = name, shared._cache_path, shared._source_stamp
        self._file_type = IndexDataCacheFile
        # A change in numba must show now, when `kernel` can still do without a cache.
        probe = self._files(None)
        inspect.signature(probe.load).bind("key")
        inspect.signature(probe.save).bind("key", "code")

    def _files(self, key: Any) -> Any:
        digest = xxhash.xxh3_128_hexdigest(repr((key, self._stamp, numba.__version__)).encode())
        return self._file_type(self._folder, f"{self._name}.{digest}", self._stamp)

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
    except (RuntimeError, ImportError, AttributeError, TypeError):
        # No folder is writable, or numba's cache is laid out anew. Each process then compiles its own.
        return numba.njit(nogil=True)(function)
    return compiled


def _pointer_to(_typing_context: Any, address: Any) -> Any:
    """In a kernel, an integer address as the pointer that `numba.carray` takes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(address), generate


pointer_to: Callable[[int], Any] = intrinsic(_pointer_to)
