"""Numba compilation with a disk cache whose failure never stops a fit."""

import contextlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core import caching, serialize


class _ChecksummedResult(caching.CompileResultCacheImpl):
    """A cache entry with a checksum. Corrupt machine code would crash or give wrong sums."""

    def reduce(self, result: Any) -> tuple[int, bytes]:
        payload = serialize.dumps(super().reduce(result))  # type: ignore[no-untyped-call]
        return zlib.crc32(payload), payload

    def rebuild(self, target_context: Any, entry: tuple[int, bytes]) -> Any:
        checksum, payload = entry
        if zlib.crc32(payload) != checksum:
            raise ValueError("The cached function does not match its checksum.")
        return super().rebuild(target_context, pickle.loads(payload))  # type: ignore[no-untyped-call]


class _RecoveringCache(caching.FunctionCache):
    """A cache in which an unreadable entry is a miss, so that it is recompiled and rewritten."""

    _impl_class = _ChecksummedResult

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)  # type: ignore[no-untyped-call]
        except Exception:  # Unpickling corrupt bytes can raise any exception.
            with contextlib.suppress(OSError):
                self.flush()  # type: ignore[no-untyped-call]
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        # The disk may be full, or a corrupt index may be read-only.
        with contextlib.suppress(Exception):
            super().save_overload(signature, result)  # type: ignore[no-untyped-call]


def compile_kernel(function: Callable[..., None]) -> Any:
    """Compile ``function`` at its first call, or load it from the cache."""
    kernel: Any = numba.njit(nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})(
        function
    )
    # With no writable cache directory, Numba raises RuntimeError, and each process compiles.
    with contextlib.suppress(RuntimeError):
        kernel._cache = _RecoveringCache(function)  # type: ignore[no-untyped-call]
    return kernel
