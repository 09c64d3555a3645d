"""The decorator for sequential loops. Import a module that uses it only where a kernel is called.

numba renews a kernel's cache when its own file changes, so a kernel calls only kernels of that file.
"""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(cache=True, nogil=True)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder is writable.
        return numba.njit(nogil=True)(function)
