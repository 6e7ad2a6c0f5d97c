"""How hot loops are compiled, and the few machine instructions that Numba does not expose.

Kernels are serial and release the GIL; parallelism comes from our own threads, which keeps them
safe across `fork`. Numba's disk cache watches only a kernel's own file, so a kernel calls into
another file only for what never changes: this module and `hashing`. A kernel must not
call `hash` on text, since loading from the cache skips the part of Numba that this needs.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import caching, cgutils
from numba.core.runtime import rtsys
from numba.extending import intrinsic

CACHE_LINE = 64  # bytes


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use, caching the result where a folder is writable."""
    compiled: Any = numba.njit(function, nogil=True, error_model="numpy")
    with contextlib.suppress(RuntimeError):  # No folder is writable.
        compiled._cache = _Cache(function)
    return compiled


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel's helper, inlined so that passing arrays to it costs no reference counting."""
    return numba.njit(function, inline="always", error_model="numpy")


class _Cache(caching.FunctionCache):
    """Numba's cache, made safe for many processes and for a full disk, and quicker to load."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CacheFiles(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba would first import all of its compiler, which takes half a second a process.
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # On a full disk, the next run compiles again.
            super().save_overload(sig, data)


class _CacheFiles(caching.IndexDataCacheFile):
    """One file for each signature, replaced whole, so any number of processes may share them.

    Numba numbers its files in an index. Two processes that compile at once can take the same
    number, and every later run then calls one signature's code with the other's arguments.
    """

    def save(self, key: Any, data: Any) -> None:
        content = self._dump((key, data))
        with self._open_for_write(self._path(key)) as file:
            file.write(self._checksum(content) + content)

    def load(self, key: Any) -> Any:
        """None if the file is absent, damaged or out of date. It is then compiled and replaced."""
        with contextlib.suppress(OSError), open(self._path(key), "rb") as file:
            checksum, content = file.read(32), file.read()
            if checksum == self._checksum(content):
                saved_key, data = pickle.loads(content)
                return data if saved_key == key else None
        return None

    def _checksum(self, content: bytes) -> bytes:
        """It covers the source file's stamp too, so that an outdated file is never unpickled."""
        return hashlib.sha256(repr(self._source_stamp).encode() + content).digest()

    def _path(self, key: Any) -> str:
        name = hashlib.sha256(repr((self._version, key)).encode()).hexdigest()[:16]
        return f"{self._index_path.removesuffix('.nbi')}.{name}.nbc"


@intrinsic
def _count_bits(_typing: Any, word: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return numba.int64(numba.uint64), generate


@intrinsic
def _lowest_bit(_typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(numba.boolean, False))

    return numba.int64(numba.uint64), generate


@intrinsic
def _copy_items(_typing: Any, target: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        to = _pointer(context, builder, target, *arguments[0:2])
        since = _pointer(context, builder, source, *arguments[2:4])
        cgutils.raw_memcpy(builder, to, since, arguments[4], target.dtype.bitwidth // 8)

    if target.dtype == source.dtype and target.layout == source.layout == "C":
        return numba.void(target, numba.int64, source, numba.int64, numba.int64), generate
    return None


@intrinsic
def _copy_from(_typing: Any, target: Any, at: Any, address: Any, start: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        to = _pointer(context, builder, target, *arguments[0:2])
        since = builder.gep(builder.inttoptr(arguments[2], to.type), [arguments[3]])
        cgutils.raw_memcpy(builder, to, since, arguments[4], target.dtype.bitwidth // 8)

    return numba.void(target, *[numba.int64] * 4), generate


@intrinsic
def _test_bytes(_typing: Any, source: Any, start: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), 64)
        since = _pointer(context, builder, source, *arguments[0:2])
        values = builder.load(builder.bitcast(since, vector.as_pointer()), align=1)
        masked = builder.and_(values, _repeated(builder, arguments[2], vector))
        return builder.bitcast(builder.icmp_unsigned("!=", masked, vector(None)), ir.IntType(64))

    return numba.uint64(source, numba.int64, numba.uint8), generate


@intrinsic
def _stream_bits(_typing: Any, target: Any, at: Any, word: Any, one: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        items = CACHE_LINE * 8 // target.dtype.bitwidth
        line = ir.VectorType(ir.IntType(target.dtype.bitwidth), items)
        to = builder.bitcast(_pointer(context, builder, target, *arguments[0:2]), line.as_pointer())
        ones, word = _repeated(builder, arguments[3], line), arguments[2]
        for number in range(64 // items):
            bits = builder.trunc(builder.lshr(word, word.type(number * items)), ir.IntType(items))
            flags = builder.bitcast(bits, ir.VectorType(ir.IntType(1), items))
            values = builder.select(flags, ones, line(None))
            store = builder.store(values, builder.gep(to, [word.type(number)]), align=CACHE_LINE)
            store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return numba.void(target, numba.int64, numba.uint64, target.dtype), generate


@intrinsic
def _fence(_typing: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        builder.fence("seq_cst")

    return numba.void(), generate


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _repeated(builder: Any, value: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector.count)(None))


# None of these checks its bounds.
count_bits: Any = _count_bits  # the set bits of a 64-bit word
lowest_bit: Any = _lowest_bit  # the number of the lowest set bit
copy_items: Any = _copy_items  # target[at:][:count] = source[start:][:count]
copy_from: Any = _copy_from  # the same, from the array that starts at an address
test_bytes: Any = _test_bytes  # a word whose bit i says whether source[start + i] & mask is not 0
# Sets target[at:][:64] to `one` or zero by the bits of a word. It must start on a cache line. These
# are streaming stores, which bypass the cache, and so need not read the lines that they replace.
stream_bits: Any = _stream_bits
fence: Any = _fence  # makes streaming stores visible to other threads
