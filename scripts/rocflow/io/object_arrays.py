"""Reader for NumPy object arrays, which are stored as pickles, that executes no code from the file.

The pickle can refer only to the stubs defined here. NumPy's constructors are never called with
its state, because they do not validate that state.
"""

import io
import math
import pickle
import pickletools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.errors import InputError

_ALLOWED_ITEM_TYPES = (str, bytes, bool, int, float, type(None))


class _NumpyStub:
    """A substitute for an ndarray or a dtype that only records its pickled arguments and state."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _decode_scalar(dtype: _NumpyStub, data: bytes) -> object:
    """Decode `data`, the raw bytes of a pickled NumPy scalar, and return a Python value.

    `dtype` holds the pickled description of the scalar's type. If that type is not a boolean, an
    integer, a float or a string, returns `dtype` itself, which `read_object_array` then rejects.
    """
    byte_order = dtype.state[1]
    type_code = byte_order + dtype.arguments[0]
    if not re.fullmatch(r"[<>|=][biufSU]\d+", type_code):
        return dtype
    return np.frombuffer(data, type_code, count=1).item() if data else ""


_STUBS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _NumpyStub,
    ("numpy", "dtype"): _NumpyStub,
    ("numpy.core.multiarray", "_reconstruct"): _NumpyStub,
    ("numpy.core.multiarray", "scalar"): _decode_scalar,
    ("numpy.core._internal", "_convert_to_stringdtype_kwargs"): _NumpyStub,
    ("pandas._libs.missing", "NA"): None,
    ("pandas", "NA"): None,
}


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that resolves only the globals in `_STUBS`."""

    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _STUBS:
            raise TypeError(f"{module}.{name}")
        stub = _STUBS[key]
        if stub is None:
            return None
        # A new wrapper each time, because a pickle can set attributes on the returned object.
        return lambda *arguments: stub(*arguments)


def _check_opcodes(pickle_bytes: bytes) -> None:
    """Reject pickle opcodes in `pickle_bytes` that could exhaust the memory or the CPU.

    Raises ValueError if a declared length or memo index exceeds the size of `pickle_bytes`, because
    the unpickler would allocate that much memory. Raises TypeError if the pickle builds a
    dictionary or a set, because hashing crafted keys can be very slow.
    """
    for opcode, argument, _ in pickletools.genops(pickle_bytes):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(pickle_bytes):
            raise ValueError("its pickle declares more objects than it contains")
        if "SET" in opcode.name or "DICT" in opcode.name:
            raise TypeError("a dictionary or a set")


def read_object_array(
    name: str, pickle_bytes: bytes, shape: tuple[int, ...]
) -> NDArray[np.object_]:
    """Unpickle the NumPy object array in `pickle_bytes` without running any code from the pickle.

    Returns an object array with the given `shape`. Raises InputError if an item is not a string,
    bytes, a boolean, a number or None; `name` identifies the array in that message. Raises
    ValueError if the number of items does not match `shape`.
    """
    try:
        _check_opcodes(pickle_bytes)
        items = _RestrictedUnpickler(io.BytesIO(pickle_bytes)).load().state[-1]
        unsupported_types = set(map(type, items)).difference(_ALLOWED_ITEM_TYPES)
        if unsupported_types:
            item_type = unsupported_types.pop()
            raise TypeError("array" if item_type is _NumpyStub else item_type.__name__)
    except TypeError as error:
        raise InputError(
            f"{name} is an object array with items other than strings and numbers ({error}), and"
            " unpickling them could run code.\nSave an array of numbers or strings, for example"
            " with numpy.stack or .astype(str)."
        ) from None
    if not isinstance(items, list) or len(items) != math.prod(shape):
        raise ValueError(f"its header declares shape {shape}, which does not match its items")
    return np.array(items, dtype=object).reshape(shape)
