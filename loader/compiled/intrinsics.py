"""The few machine instructions that Numba does not expose."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

CACHE_LINE = 64  # bytes
_CHOSEN_FEATURES: Any = vars(numba.config)["CPU_FEATURES"]  # None, unless Numba was told its target
_FEATURES = get_host_cpu_features() if _CHOSEN_FEATURES is None else _CHOSEN_FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES  # All here is right without it, but `pick_bits` is slow.
_VECTOR_BYTES = 64 if HAS_AVX512 else 32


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
def _highest_bit(_typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        zeros = builder.ctlz(arguments[0], context.get_constant(numba.boolean, False))
        return builder.sub(zeros.type(63), zeros)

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
def _copy_bytes(_typing: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        to, since = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, since, arguments[2], 1)

    return numba.void(*[numba.int64] * 3), generate


@intrinsic
def _prefetch(_typing: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer, word = cgutils.voidptr_t, ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        to_read, for_long, as_data = word(0), word(3), word(1)
        builder.call(
            function, [builder.inttoptr(arguments[0], pointer), to_read, for_long, as_data]
        )

    return numba.void(numba.int64), generate


@intrinsic
def _pointer_to(_typing: Any, address: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(like)(numba.int64, like), generate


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
def _pick_bits(_typing: Any, source: Any, start: Any, numbers: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(16), 32)

        def load(pointer: Any) -> Any:
            return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)

        table = load(_pointer(context, builder, source, *arguments[0:2]))
        first = _pointer(context, builder, numbers, *arguments[2:4])
        word = ir.IntType(64)(0)
        for half in (0, 32):
            wanted = load(builder.gep(first, [word.type(half)]))
            places, picked = builder.lshr(wanted, vector([4] * 32)), vector(None)
            for lane in map(ir.IntType(32), range(32)):  # LLVM makes one instruction of these.
                item = builder.extract_element(table, builder.extract_element(places, lane))
                picked = builder.insert_element(picked, item, lane)
            picked = builder.lshr(picked, builder.and_(wanted, vector([15] * 32)))
            bits = builder.bitcast(builder.trunc(picked, _flags(32)), ir.IntType(32))
            word = builder.or_(word, builder.shl(builder.zext(bits, word.type), word.type(half)))
        return word

    if source.dtype == numba.uint8 and numbers.dtype == numba.uint16:
        return numba.uint64(source, numba.int64, numbers, numba.int64), generate
    return None


@intrinsic
def _spread_bits(_typing: Any, target: Any, at: Any, word: Any, one: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        for values, to in _vectors(context, builder, target, arguments):
            builder.store(values, to, align=1)

    return numba.void(target, numba.int64, numba.uint64, target.dtype), generate


@intrinsic
def _stream_bits(_typing: Any, target: Any, at: Any, word: Any, one: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        for values, to in _vectors(context, builder, target, arguments):
            store = builder.store(values, to, align=_VECTOR_BYTES)
            store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
            # This only keeps the compiler from mixing the halves of several lines, which is slow.
            builder.fence("release", "singlethread")

    return numba.void(target, numba.int64, numba.uint64, target.dtype), generate


@intrinsic
def _fence(_typing: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        builder.fence("seq_cst")

    return numba.void(), generate


def _vectors(context: Any, builder: Any, target: Any, arguments: Any) -> Any:
    """For `spread_bits`'s arguments, yield the values of each vector and where they go."""
    width = target.dtype.bitwidth
    items = _VECTOR_BYTES * 8 // width
    vector = ir.VectorType(ir.IntType(width), items)
    to = builder.bitcast(_pointer(context, builder, target, *arguments[0:2]), vector.as_pointer())
    ones, word = _repeated(builder, arguments[3], vector), arguments[2]

    def bits(first: int, count: int) -> Any:
        return builder.trunc(builder.lshr(word, word.type(first)), ir.IntType(count))

    for first in range(0, 64, items):
        if HAS_AVX512 or width < items:
            is_set = builder.bitcast(bits(first, items), _flags(items))
        else:  # Every item tests its own bit in a copy of the word, which several vectors share.
            own_bits = vector([1 << (first + item) % width for item in range(items)])
            copies = _repeated(builder, bits(first - first % width, width), vector)
            is_set = builder.icmp_unsigned("==", builder.and_(copies, own_bits), own_bits)
        yield (
            builder.select(is_set, ones, vector(None)),
            builder.gep(to, [word.type(first // items)]),
        )


def _flags(count: int) -> Any:
    return ir.VectorType(ir.IntType(1), count)


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _repeated(builder: Any, value: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector.count)(None))


# None of these checks its bounds.
count_bits: Any = _count_bits  # the set bits of a 64-bit word
lowest_bit: Any = _lowest_bit  # the number of the lowest set bit
highest_bit: Any = _highest_bit  # the number of the highest set bit
copy_items: Any = _copy_items  # target[at:][:count] = source[start:][:count]
copy_bytes: Any = _copy_bytes  # copies so many bytes to one address from another
prefetch: Any = _prefetch  # asks for an address's cache line, which need not exist
pointer_to: Any = _pointer_to  # an address as a pointer to values like the second argument
test_bytes: Any = _test_bytes  # a word whose bit i says whether source[start + i] & mask is not 0
pick_bits: Any = _pick_bits  # a word whose bit i is bit numbers[at + i] of source[start:][:64]
spread_bits: Any = _spread_bits  # sets target[at:][:64] to `one` or zero by the bits of a word
# The same, for a target that starts on a cache line. These are streaming stores, which bypass the
# cache, and so need not read the lines that they replace.
stream_bits: Any = _stream_bits
fence: Any = _fence  # makes streaming stores visible to other threads
