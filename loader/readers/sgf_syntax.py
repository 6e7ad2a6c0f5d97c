"""SGF's syntax: a stream of games → the properties along each main line, with their lines.

It works on bytes, since the properties that we use are ASCII.
"""

import itertools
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
# What may follow a value: another value, a property, or the end of a game. That end counts only if
# no bracket comes between it and the next game.
_GOES_ON = re.compile(
    rb"\s*+\[|[\s;(]*+(?:[A-Z][A-Za-z]*+\s*+\[|\)[^\[\]]*?(?:\(\s*+;|\Z)|[A-Za-z]*+\s*+\Z)"
)
_NEAR, _FAR = 1 << 8, 1 << 12  # A wrong reading may never end, so look close by first.
_LONGEST_READING = 1 << 20  # of two-byte text, which a pattern takes slowly, byte by byte

Property = tuple[bytes, bytes, int]  # its name, its value, and the value's offset in the game


class Tree(NamedTuple):
    """One game: its bytes, and the nodes of its main line."""

    source: bytes
    line: int  # of the source's first byte
    nodes: list[list[Property]]
    fault: int | None  # the offset at which the game stopped being SGF
    unclosed: bool  # whether all that is wrong there is that it lacks its last parenthesis

    def line_at(self, offset: int) -> int:
        return self.line + self.source.count(b"\n", 0, offset)


class _Parsed(NamedTuple):
    nodes: list[list[Property]]
    fault: int | None
    end: int  # in the data, just after the game
    ran_out: bool = False  # of data
    unclosed: bool = False
    too_large: bool = False


def trees(stream: text.Stream, name: str) -> Iterator[Tree | Reject]:
    """Each game in turn. Text between games is passed over, unless it holds moves."""
    chunks = text.utf8(stream)
    data = b""  # what has been read, and not yet dropped
    at = 0  # in `data`, how far it has been parsed
    line = 1
    reported = False  # that something is wrong since the last sound game
    while True:
        start = _START.search(data, at)
        stray = _MOVE.search(data, at, start.start() if start else len(data))
        if stray and not reported:
            reason = "moves stand outside any game, so a parenthesis or a bracket is misplaced"
            stray_line = line + data.count(b"\n", at, stray.start())
            yield Reject(name, stray_line, stray[0].decode(), reason)
            reported = True
        # With no game in sight, the last bytes are kept, since one may begin in them.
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
            count = 1 + min(3 * held, MAX_GAME - held) // text.PIECE
            if more := b"".join(itertools.islice(chunks, max(count, 0))):
                data = data[begin:] + more
                at = 0
                continue
            if not parsed:
                return
        at = parsed.end
        yield Tree(data[begin:at], line, parsed.nodes, parsed.fault, parsed.unclosed)
        line += data.count(b"\n", begin, at)
        reported = parsed.fault is not None


def _parse(data: bytes, begin: int) -> _Parsed:
    """Parse the game that opens at `begin`. Offsets in its nodes and `fault` count from there."""
    nodes: list[list[Property]] = []
    at = begin
    depth = 0  # of parentheses
    on_main_line = True
    name = b""  # of the latest property
    fault = None
    # Of the latest opening parenthesis: its offset, the main line's nodes before it, nodes since.
    branch = before_branch = branch_nodes = 0
    for _ in range(MAX_TOKENS):
        match = _TOKEN.match(data, at)
        end = match.end() if match else None
        if match and match.lastindex == 2:  # A property, whose value is not UTF-8.
            end = _value_end(data, match.end())
        if not (match and end):
            junk = None if _UNFINISHED.match(data, at) else _JUNK.match(data, at)
            unclosed = fault is None and not junk and not data[at:].strip()
            if fault is None and (on_main_line or not junk):
                fault = at - begin
                on_main_line = False
            if not junk:
                return _Parsed(nodes, fault, len(data), ran_out=True, unclosed=unclosed)
            at = junk.end()  # On to the game's end, so that its variations do not pass for games.
            continue
        mark, label, value = match.groups()
        if label in _ROOT_ONLY and depth > 1 and branch_nodes == 1:
            # That was no variation but the next game: this one lacks its closing parenthesis.
            where = branch - begin if fault is None else fault
            return _Parsed(nodes[:before_branch], where, branch, unclosed=fault is None)
        if mark == b"(":
            depth += 1
            branch = match.start(1)
            before_branch = len(nodes)
            branch_nodes = 0
        elif mark == b")":
            depth -= 1
            on_main_line = False  # The main line takes every first branch.
            if depth == 0:
                return _Parsed(nodes, fault, match.end())
        elif mark == b";":
            branch_nodes += 1
            if on_main_line:
                nodes.append([])
                name = b""
        elif on_main_line:
            # Old files write AddBlack for AB. A value with no name adds to the last property.
            name = label.translate(None, b"abcdefghijklmnopqrstuvwxyz") or label.upper() or name
            if value is None:
                value = data[match.end() : end - 1]
            if not nodes:  # The first semicolon was left out.
                nodes.append([])
            nodes[-1].append((name, value, end - 1 - len(value) - begin))
        at = end
    return _Parsed(nodes, fault, at, too_large=True)


def _value_end(data: bytes, start: int) -> int | None:
    """The offset just after the closing bracket of a value that is not UTF-8, if it has one.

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
