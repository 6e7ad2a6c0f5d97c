"""Copying many short pieces of memory end to end, without a call of `memcpy` for each."""

from numba.extending import register_jitable

from loader.compiled.intrinsics import copy_bytes

MOST_EXCESS = 128  # bytes
_PAGE = 4096  # bytes, on any system at the least


@register_jitable(forceinline=True)
def copy_short(target: int, source: int, count: int, usual: int) -> None:
    """Copy `count` bytes between two addresses, and perhaps up to MOST_EXCESS more.

    A copy of fixed length takes an instruction or two, and no branch that is hard to predict. The
    next piece overwrites the excess. That is read only from a page that the source is on.

    Args:
        usual: The pieces' mean length. The fixed one leaves room for most that are longer.
    """
    fixed = 1 if usual <= 1 else 4 if usual <= 4 else 32 if usual <= 24 else MOST_EXCESS
    # An empty piece may lie just past its array, so only the byte before it is sure to exist.
    left_on_page = _PAGE - 1 - ((source - 1) & (_PAGE - 1))
    if count > fixed or fixed > left_on_page:
        copy_bytes(target, source, count)
    elif fixed == 1:
        copy_bytes(target, source, 1)
    elif fixed == 4:
        copy_bytes(target, source, 4)
    elif fixed == 32:
        copy_bytes(target, source, 32)
    else:
        copy_bytes(target, source, MOST_EXCESS)
