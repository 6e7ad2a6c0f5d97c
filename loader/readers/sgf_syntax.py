"""SGF's syntax: a stream of games → the properties along each main line, with their lines.

It works on bytes, since the properties that we use are ASCII.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from loader.errors import DataError
from loader.readers import text
from loader.readers.events import Reject

MAX_GAME = 64 << 20  # bytes, with all variations and comments
MAX_TOKENS = 1_000_000  # nodes, values and parentheses in a game

_UTF8 = (
    rb"(?:[^\\\]\x80-\xff]++|\\[\0-\x7f]?+|[\xc2-\xdf][\x80-\xbf]"
    rb"|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3})*+"
)
_MOVE = re.compile(rb";\s*+[BW]\s*+\[[a-z]{0,2}\]")
_START = re.compile(rb"\(\s*+(?:;|[A-Z]{2}\[)")  # Some programs leave out the first semicolon.
# A mark; or a property's name and, if that is UTF-8, its value.
_TOKEN = re.compile(rb"\s*+(?:([();])|([A-Za-z]*+)\s*+\[(?:(%b)\])?+)" % _UTF8)
_UNFINISHED = re.compile(rb"\s*+[A-Za-z]*+\s*+(\[|\Z)")
_JUNK = re.compile(rb"\s*+(?:[A-Za-z]++|.)", re.DOTALL)
_ROOT_ONLY = (b"GM", b"FF", b"SZ")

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
_LONGEST_READING = 1 << 20  # of two-byte text, which a pattern takes slowly, byte by byte


class Tree(NamedTuple):
    source: bytes
    line: int  # of the source's first byte
    nodes: list[list[tuple[bytes, bytes, int]]]  # each property's name, value and offset
    fault: int | None  # where the game stopped being SGF
    unclosed: bool  # whether all that is wrong there is that it lacks its last parenthesis

    def line_at(self, offset: int) -> int:
        return self.line + self.source.count(b"\n", 0, offset)


class _Parsed(NamedTuple):
    nodes: list[list[tuple[bytes, bytes, int]]]
    fault: int | None
    end: int
    ran_out: bool = False  # of data
    unclosed: bool = False
    too_large: bool = False


def trees(stream: text.Stream, name: str) -> Iterator[Tree | Reject]:
    """Text between games is passed over, as the specification asks, unless it holds moves."""
    chunks, data, at, line, reported = text.utf8(stream), b"", 0, 1, False
    while True:
        start = _START.search(data, at)
        stray = _MOVE.search(data, at, start.start() if start else len(data))
        if stray and not reported:
            reason = "moves stand outside any game, so a parenthesis or a bracket is misplaced"
            yield Reject(
                name, line + data.count(b"\n", at, stray.start()), stray[0].decode(), reason
            )
            reported = True
        begin = start.start() if start else max(at, len(data) - 64)
        line += data.count(b"\n", at, begin)
        parsed = _parse(data, begin) if start else None
        if parsed and (parsed.too_large or parsed.end - begin > MAX_GAME):
            raise DataError(
                f"{name}, line {line}: the game is larger than the limit of {MAX_GAME >> 20} MB or "
                f"{MAX_TOKENS:,} nodes and values. Check that the file is SGF, or remove the "
                "game's variations."
            )
        if not parsed or parsed.ran_out:  # The game may go on in what has not been read.
            # Multiplying what is held keeps the repeated parsing of a large game linear.
            held = len(data) - begin
            wanted = range(1 + min(3 * held, MAX_GAME - held) // text.PIECE)
            if more := b"".join(chunk for _, chunk in zip(wanted, chunks, strict=False)):
                data, at = data[begin:] + more, 0
                continue
            if not parsed:
                return
        at = parsed.end
        yield Tree(data[begin:at], line, parsed.nodes, parsed.fault, parsed.unclosed)
        line, reported = line + data.count(b"\n", begin, at), parsed.fault is not None


def _parse(data: bytes, begin: int) -> _Parsed:
    nodes: list[list[tuple[bytes, bytes, int]]] = []
    at, depth, on_main_line, name, fault = begin, 0, True, b"", None
    branch = before_branch = branch_nodes = 0  # of the latest parenthesis
    for _ in range(MAX_TOKENS):
        match = _TOKEN.match(data, at)
        end = match and (_value_end(data, match.end()) if match.lastindex == 2 else match.end())
        if not (match and end):
            junk = None if _UNFINISHED.match(data, at) else _JUNK.match(data, at)
            unclosed = fault is None and not junk and not data[at:].strip()
            if fault is None and (on_main_line or not junk):
                fault, on_main_line = at - begin, False
            if not junk:
                return _Parsed(nodes, fault, len(data), ran_out=True, unclosed=unclosed)
            at = junk.end()  # On to the game's end, so that its variations do not pass for games.
            continue
        mark, label, value = match.groups()
        if label in _ROOT_ONLY and depth > 1 and branch_nodes == 1:
            # That was no variation but the next game: this one lacks its closing parenthesis.
            where = branch - begin if fault is None else fault
            return _Parsed(nodes[:before_branch], where, branch, unclosed=fault is None)
        branch_nodes += mark == b";"
        if mark == b"(":
            depth, branch, before_branch, branch_nodes = depth + 1, match.start(1), len(nodes), 0
        elif mark == b")":
            depth, on_main_line = depth - 1, False  # The main line takes every first branch.
            if depth == 0:
                return _Parsed(nodes, fault, match.end())
        elif on_main_line and mark:
            nodes.append([])
            name = b""
        elif on_main_line:
            # Old files write AddBlack for AB. A value with no name adds to the last property.
            name = label.translate(None, b"abcdefghijklmnopqrstuvwxyz") or label.upper() or name
            value = data[match.end() : end - 1] if value is None else value
            nodes = nodes or [[]]
            nodes[-1].append((name, value, end - 1 - len(value) - begin))
        at = end
    return _Parsed(nodes, fault, at, too_large=True)


def _value_end(data: bytes, start: int) -> int | None:
    """Just after the closing bracket of a value that is not UTF-8.

    In Shift-JIS, GBK and Big5 a character's second byte may be a backslash or a bracket. `CA` is
    often absent or wrong, and names get cut mid-character, so each value is judged by its own
    bytes: it ends at the first bracket, in any of these readings, after which SGF goes on.
    """
    for reach in (_NEAR, _FAR, len(data)):
        plain = _ONE_BYTE.match(data, start, start + reach)
        stop = start + min(reach, _LONGEST_READING)
        others = [form.match(data, start, stop) for form in _TWO_BYTES]
        ends = [m.end() for m in (plain, *others) if m and _GOES_ON.match(data, m.end())]
        # A reading that would swallow a move is less likely than a fault, which gets reported.
        if ends and not (plain and _MOVE.search(data, plain.end(), min(ends))):
            return min(ends)
        if plain and reach != _NEAR:
            return plain.end()
    return None
