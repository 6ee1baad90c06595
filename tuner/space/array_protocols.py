"""Views another library's array as a NumPy array, through DLPack or the buffer protocol."""

from typing import Any

import numpy as np

_PROTOCOLS = ("__dlpack__", "__array__", "__array_interface__")


def is_array(given: Any) -> bool:
    """Whether this is an array of any library. A list or a single number is none."""
    if any(hasattr(given, name) for name in _PROTOCOLS):
        return not isinstance(given, np.generic)
    try:
        memoryview(given).release()
    except (TypeError, ValueError, BufferError):
        return False
    return True


def numpy_view(given: Any) -> np.ndarray[Any, Any]:
    """Like `numpy.asarray`, which knows no DLPack, and takes bytes for text."""
    # DLPack has no structs, so NumPy's own arrays do not go through it.
    if isinstance(given, np.ndarray):
        return np.asarray(given)
    if hasattr(given, "__dlpack__"):
        # PyTorch exports a lazily negated tensor, such as `z.conj().imag`, with the wrong sign.
        if hasattr(given, "is_neg") and given.is_neg():
            raise BufferError("It is negated lazily. Use tensor.resolve_neg()")
        return np.from_dlpack(given)
    array = np.asarray(memoryview(given) if isinstance(given, bytes) else given)
    # These are C's chars, as from `ctypes.create_string_buffer`.
    return array.view(np.uint8) if array.dtype == "S1" else array
