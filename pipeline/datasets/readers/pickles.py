"""Loading of pickled plain values and numeric arrays, without importing or calling any global."""

import io
import mmap
import pickle
import pickletools
from collections import Counter
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

# A CIFAR file has only a few. Hashing deeply nested tuples overflows the C stack.
_MAX_TUPLE_COUNT = 32
_DTYPE_CODES = ("u1", "i2", "i4", "i8", "f4", "f8")


class PickledArray:
    """Replaces numpy's ndarray. `array` stays None unless it is row-major and numeric."""

    _array: NDArray[Any] | None = None

    def __init__(self, *_arguments: object) -> None:
        pass

    @property
    def array(self) -> NDArray[Any] | None:
        return self._array if isinstance(self._array, np.ndarray) else None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype, is_column_major, content = state
        code = dtype.code.decode() if isinstance(dtype.code, bytes) else dtype.code
        if code in _DTYPE_CODES and not is_column_major and isinstance(content, bytes | bytearray):
            byte_order = ">" if dtype.is_big_endian else "<"
            self._array = np.frombuffer(content, byte_order + code).reshape(shape)


class _PickledDtype:
    is_big_endian = False

    def __init__(self, code: object, *_flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.is_big_endian = state[1] in (">", b">")


def _load_buffer(content: object, dtype: object, shape: object, order: object) -> PickledArray:
    """Replaces the function with which protocol 5 restores an array."""
    array = PickledArray()
    array.__setstate__((shape, dtype, order != "C", content))
    return array


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            # A new subclass per lookup, because a pickle can set attributes on it.
            return type(name, (_PickledDtype if name == "dtype" else PickledArray,), {})
        if module.split(".")[0] == "numpy" and name == "_frombuffer":
            return lambda *arguments: _load_buffer(*arguments[:4])
        if (module, name) == ("_codecs", "encode"):  # Python 3's bytes, in protocol 2
            return lambda text, _encoding: str.encode(text, "latin-1")
        raise pickle.UnpicklingError(f"global {module}.{name} is not allowed")


def load_plain_pickle(content: bytes | mmap.mmap) -> Any:
    """Load `content`, with Python 2 strings as bytes. Raise ValueError if it is invalid."""
    stream: Any = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        _validate_opcodes(stream)
        stream.seek(0)
        return _RestrictedUnpickler(stream, encoding="bytes").load()
    except Exception as error:  # The unpickler raises many types on corrupt files.
        raise ValueError(str(error)[:100]) from error


def _validate_opcodes(stream: IO[bytes]) -> None:
    """Reject lengths and memo indices that the unpickler would allocate without validation."""
    opcode_counts: Counter[str] = Counter()
    for count, (operation, argument, _) in enumerate(pickletools.genops(stream)):
        opcode_counts[operation.name.rstrip("123")] += 1
        has_oversized_memo_index = operation.name.endswith("PUT") and int(argument or 0) > count + 1
        if has_oversized_memo_index or opcode_counts["TUPLE"] > _MAX_TUPLE_COUNT:
            raise ValueError(f"not plain data: unexpected {operation.name} at opcode {count}")
