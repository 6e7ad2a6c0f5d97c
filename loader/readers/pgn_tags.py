"""What PGN's tags and results mean, whichever game they are of."""

import math
import re

from loader.readers.format import up_to_last

# These come before Result. So one that follows it after a blank line is the next game's.
BEFORE_RESULT = ("event", "site", "date", "round", "white", "black")

_POINTS = r"1/2|½|0[.,]5|\d\d?"
RESULT = re.compile(rf"({_POINTS}) *+[-:\u2010-\u2014\u2212] *+({_POINTS})", re.ASCII)
# Where a game has surely ended: after its result, or before the next one's first tag or move.
_GAME_END = re.compile(
    rb"\s(?:1-0|0-1|1/2-1/2|\*)(?=[ \t]*+(?:[\r\n]|\Z))|\s\d\d?-\d\d?[ \t]*+[\r\n]"
    rb"|[^\]\s]\s*+(?<=[\r\n])(?=\[[A-Za-z]|1\.)"
)


def whole_pgn_bytes(data: bytes) -> int:
    """`Format.whole_bytes` for PGN."""
    return up_to_last(_GAME_END, data)


def tag_text(written: str) -> str:
    """A tag's value without its quotes and escapes."""
    if written[:1] == written[-1:] == '"' and written[1:2] != '"':
        value = written[1:-1]
    else:  # The last of these is for quotes that are not UTF-8.
        value = written.strip("\"'“”],; \t\u00a0\ufffd")
    return value.replace('\\"', '"').replace("\\\\", "\\").strip()


def lead(result: str, total: int = 1) -> float:
    """The first number of a result such as 1-0, 0.5:0.5 or 34-30, less the second.

    It is NaN unless they add up to `total`.
    """
    found = RESULT.fullmatch("½-½" if result in ("1/2", "½") else result)
    if not found:
        return math.nan
    first, second = (int(points) if points.isdecimal() else 0.5 for points in found.groups())
    return first - second if first + second == total else math.nan


def agreed(tagged: float, final: float) -> float:
    """The score by the Result tag and by the result after the moves. NaN if they differ."""
    if math.isnan(tagged):
        return final
    return tagged if tagged == final or math.isnan(final) else math.nan
