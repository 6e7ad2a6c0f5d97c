"""Where an SGF value ends, in text of any character set.

In Shift-JIS, GBK and Big5 a character's second byte may be a backslash or a bracket. `CA` is often
absent or wrong, and names get cut mid-character, so each value is judged by its own bytes.
"""

import re

UTF8 = (
    rb"(?:[^\\\]\x80-\xff]++|\\[\0-\x7f]?+|[\xc2-\xdf][\x80-\xbf]"
    rb"|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3})*+"
)
MOVE = re.compile(rb";\s*+[BW]\s*+\[[a-z]{0,2}\]")

_ONE_BYTE = re.compile(rb"(?:[^\\\]]++|\\.)*+\]", re.DOTALL)
_TWO_BYTES = [
    re.compile(rb"(?:\\?+[%b][\x40-\xfe]|[^\\\]]|\\.)*+\]" % first_bytes, re.DOTALL)
    for first_bytes in (rb"\x81-\xfe", rb"\x81-\x9f\xe0-\xfc")  # GBK and Big5; Shift-JIS
]
# With a further value, a property, or a tree's end that no bracket follows before the next tree.
_GOES_ON = re.compile(
    rb"\s*+\[|[\s;(]*+(?:[A-Z][A-Za-z]*+\s*+\[|\)[^\[\]]*?(?:\(\s*+;|\Z)|[A-Za-z]*+\s*+\Z)"
)
_NEAR, _FAR = 1 << 8, 1 << 12  # A wrong reading may never end, so look close by first.


def value_end(data: bytes, start: int) -> int | None:
    """Just after the bracket of a value that is not UTF-8: the first after which SGF goes on."""
    for reach in (_NEAR, _FAR, len(data)):
        plain, *others = (
            form.match(data, start, start + reach) for form in (_ONE_BYTE, *_TWO_BYTES)
        )
        ends = [m.end() for m in (plain, *others) if m and _GOES_ON.match(data, m.end())]
        # A reading that would swallow a move is less likely than a fault, which gets reported.
        if ends and not (plain and MOVE.search(data, plain.end(), min(ends))):
            return min(ends)
        if plain and reach != _NEAR:
            return plain.end()
    return None
