"""SGF's syntax: a stream of games → the properties along each main line, with their lines.

It works on bytes, since the properties that we use are ASCII. GGF has the same syntax.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from loader.errors import DataError
from loader.readers import text
from loader.readers.events import Diagnostic, Reject

MAX_GAME = 64 << 20  # bytes, with all variations and comments
MAX_TOKENS = 1_000_000  # nodes, values and parentheses in a game
MAX_OTHER_TEXT = 1 << 20  # bytes of a value that is not UTF-8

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
_ROOT = re.compile(rb"\(\s*+;?[^;()]{0,1000}?(?<![A-Z])(?:GM|FF|SZ)\[")
_ROOT_ONLY = (b"GM", b"FF", b"SZ")
# The end of a value that was cut short, and so ran on to the next game's first closing bracket.
_NEXT_GAME = re.compile(rb"\(\s*+(?:;\s*+([A-Za-z]++)|GM|FF|SZ|CA|AP)\s*+\[[^\[\]]*+\]")
_POINTS = (b"B", b"W", b"AB", b"AW", b"AE")  # properties that never hold text

# Up to the next bracket that may end a value. Backslashes after a byte that is not ASCII may be
# part of a character, so they are not taken to escape it.
_TO_BRACKET = re.compile(rb"(?:[^\\\]]++|(?<=[\x80-\xff])\\++|\\.)*+\]", re.DOTALL)
_GOES_ON = re.compile(  # What shows that a value has ended:
    rb"\s*+\["  # another value
    rb"|[\s;(]*+[A-Z][A-Za-z]*+\s*+\["  # a property
    rb"|[\s;(]*+\)[^\[\]]*?(?:\(\s*+;|\Z)"  # the game's end, and no bracket before the next game
    rb"|[\s;(]*+[A-Za-z]*+\s*+\Z"  # the end of the data
    rb"|[^\]]*?[A-Z]\[[^\[\]\\\x80-\xff]*+\]"  # junk, and then a property that must not be lost
)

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

    def quote(self, properties: list[Property], index: int) -> tuple[int, str]:
        """The line and the text of one of these properties."""
        key, value, offset = properties[index]
        return self.line_at(offset), f"{key.decode()}[{value.decode(errors='replace')}]"

    def problem(self, name: str) -> Reject | Diagnostic | None:
        """What is to be reported about the syntax of this game, which is in the file `name`."""
        if self.fault is None:
            return None
        rest = self.source[self.fault :].lstrip()
        line = self.line_at(len(self.source) - len(rest))
        if self.unclosed:
            message = "the game lacks its last parenthesis, so it may be cut short"
            return Diagnostic(name, line, message)
        reason = "the record is malformed or cut short; the game is kept up to there"
        return Reject(name, line, rest[:40].decode(errors="replace"), reason)


class _Parsed(NamedTuple):
    nodes: list[list[Property]]
    fault: int | None
    end: int  # in the data, just after the game
    ran_out: bool = False  # of data
    unclosed: bool = False
    too_large: bool = False
    has_long_text: bool = False


def trees(stream: text.Stream, name: str) -> Iterator[Tree | Reject]:
    """Each game in turn. Text between games is passed over, unless it holds moves."""
    head = stream.read(256)
    found_any = False
    for tree in _trees(text.Rewound(head, stream), name):
        found_any = True
        yield tree
    if head.strip() and not found_any:
        yield Reject(name, 1, head.decode(errors="replace"), "the file holds no SGF or GGF game")


def whole_trees(data: bytes) -> int:
    """Where the last closed game ends. `data` may begin inside an earlier one."""
    root = _ROOT.search(data)
    at, end = root.start() if root else 0, 0
    while start := _START.search(data, at):
        parsed = _parse(data, start.start())
        if parsed.ran_out or parsed.too_large or parsed.has_long_text:
            break
        at = end = parsed.end
    return end


def _trees(stream: text.Stream, name: str) -> Iterator[Tree | Reject]:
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
        if parsed and parsed.has_long_text:
            raise DataError(
                f"{name}, line {line}: the game has a value that is not UTF-8, and is longer than "
                f"the limit of {MAX_OTHER_TEXT >> 20} MB. Shorten it, or save the file as UTF-8."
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
            if end and end - match.end() > MAX_OTHER_TEXT:
                return _Parsed(nodes, fault, end, has_long_text=True)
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
        if not mark and (value is None or b"[" in value):
            next_game = _game_within(data, match.end(2), end, label)
            if next_game is not None:
                return _Parsed(nodes, at - begin if fault is None else fault, next_game)
        if label in _ROOT_ONLY and depth > 1 and branch_nodes <= 1:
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


def _game_within(data: bytes, start: int, end: int, label: bytes) -> int | None:
    """The offset of a game that begins inside the value from `start` to `end`, if one does.

    A comment may quote SGF, but then escapes its brackets. Where it fails to, it quotes moves.
    """
    found = _NEXT_GAME.search(data, start, end)
    if not found or found[0].endswith(b"\\]"):
        return None
    quotes_a_move = found[1] in (b"B", b"W") and label not in _POINTS
    return None if quotes_a_move else found.start()


def _value_end(data: bytes, start: int) -> int | None:
    """The offset just after the closing bracket of a value that is not UTF-8, if it has one.

    After a byte that is not ASCII, a backslash or a bracket may be a character's second byte, as
    in Shift-JIS, GBK and Big5. `CA` cannot settle that: it may come later or be absent, and names
    get cut mid-character. So a bracket there ends the value only if SGF goes on after it.
    """
    at = start
    while found := _TO_BRACKET.match(data, at):
        at = found.end()
        last_byte = found[0][:-1].rstrip(b"\\")[-1:]  # before the bracket and any backslashes
        if last_byte.isascii() or _GOES_ON.match(data, at):
            return at
    return None
