"""SGF games of Go and Gomoku: the main line, with set-up stones, komi or rule, and result."""

import functools
import math
import re
from collections.abc import Iterator

import numpy as np

from loader.games import BLACK, WHITE, Game, Go, Gomoku, go
from loader.games.game import MAX_SIZE
from loader.games.gomoku import rule_named
from loader.readers import text
from loader.readers.events import Count, Event, Reject
from loader.readers.format import Format, Head
from loader.readers.records import NOT_A_MOVE, GameFilter, Record
from loader.readers.sgf_syntax import Tree, trees

_GAMES: dict[str, tuple[type[Game], int]] = {"1": (Go, 19), "4": (Gomoku, 15)}  # by GM, with SZ
_SET_UP = {b"AE": go.CLEAR, b"AB": go.ADD_BLACK, b"AW": go.ADD_WHITE}
_MOVES = {b"B": go.BLACK_MOVE, b"W": go.WHITE_MOVE}
_FACTS = (b"GM", b"SZ", b"KM", b"RE", b"RU", b"HA")
_FOX = (b"foxwq", b"YuanYu")  # as `AP`
_MOST_KOMI = 50  # A whole number from here on is in some server's unknown unit.

Property = tuple[bytes, bytes, int]


def read(stream: text.Stream, name: str, wanted: GameFilter) -> Iterator[Record | Event]:
    head = stream.read(256)
    found = not head.strip()
    for tree in trees(text.Rewound(head, stream), name):
        found = True
        yield from _game(tree, name, wanted) if isinstance(tree, Tree) else [tree]
    if not found:
        yield Reject(name, 1, head.decode(errors="replace"), "the file holds no SGF game")


def _game(tree: Tree, name: str, wanted: GameFilter) -> Iterator[Record | Event]:
    facts = {
        key.decode(): value.decode("latin-1").strip()
        for node in reversed(tree.nodes)
        for key, value, _ in node
        if key in _FACTS
    }
    stated = facts.get("GM")
    number = stated or ("4" if wanted.game == Gomoku.name else "1")
    if number not in _GAMES:
        yield Count("SGF games passed over, being neither Go nor Gomoku")
        return
    kind, usual = _GAMES[number]
    size = re.fullmatch(r"(\d{1,2})(:\1)?", facts.get("SZ") or str(usual), re.ASCII)
    if not size or not 2 <= int(size[1]) <= MAX_SIZE:
        reason = f"the board is not a square of 2 to {MAX_SIZE} lines"
        yield Reject(name, tree.line, f"SZ[{facts['SZ']}]", reason)
        return
    game = kind(int(size[1]))
    if not stated and not wanted.game:
        yield Count("SGF games read as Go, since they name no game (or use --game gomoku)")
    elif not stated and wanted.admits(game):
        yield Count(f"SGF games that name no game, read as --game {game.name}")

    steps = list(_steps(tree, game.size))
    actions, extras = [action for action, _ in steps], dict[str, np.generic]()
    problem = None
    if tree.fault is not None:
        rest = tree.source[tree.fault :].lstrip()
        where = tree.line_at(len(tree.source) - len(rest))
        problem = (where, rest[:40].decode(errors="replace"), "the SGF is malformed or cut short")
    if kind is Go:
        if actions and actions[0] // go.KIND == go.WHITE_MOVE and _handicap(facts) > 1:
            reason = "the handicap stones are not given, so every board would be wrong"
            if wanted.admits(game):
                yield Reject(name, tree.line, f"HA[{facts['HA']}]", reason)
            return
        komi = _komi(facts.get("KM", ""))
        if komi == 0 and not _handicap(facts) and _is_from_fox(tree):
            komi = None  # It writes 0 for even games too, some of which end in half a point.
        extras = {"komi": np.float32(komi or 0), "has_komi": np.bool_(komi is not None)}
    else:
        extras = {"rule": np.uint8(rule_named(facts.get("RU", "")))}
        turns = next((t for t, a in enumerate(actions) if a >= 0 and a // go.KIND != t % 2), None)
        if turns is not None:
            reason = "Gomoku is read only as moves in turn, from Black on, with no set-up stones"
            problem = (*_source(tree, steps, turns), reason)
        actions = [action % go.KIND if action >= 0 else action for action in actions[:turns]]
    if problem and wanted.admits(game):
        yield Reject(name, problem[0], problem[1], f"{problem[2]}; the game is kept up to there")
    source = functools.partial(_source, tree, steps)
    yield Record(name, game, actions, source, _score(facts.get("RE", "")), extras)


def _steps(tree: Tree, size: int) -> Iterator[tuple[int, Property]]:
    """Go's actions. Within a node, stones are set up before the move is played."""
    points = _points(size)
    for node in tree.nodes:
        for stone in node:
            if stone[0] in _SET_UP and stone[1].strip():
                first, _, last = stone[1].strip().partition(b":")  # Two corners give a rectangle.
                corners = [points.get(first, NOT_A_MOVE), points.get(last or first, NOT_A_MOVE)]
                if not all(0 <= corner < size * size for corner in corners):
                    yield NOT_A_MOVE, stone
                    continue
                xs, ys = map(sorted, zip(*(divmod(c, size) for c in corners), strict=True))
                for x in range(xs[0], xs[1] + 1):
                    for y in range(ys[0], ys[1] + 1):
                        yield _SET_UP[stone[0]] * go.KIND + x * size + y, stone
        for move in node:
            if move[0] in _MOVES and move[1] != b"resign":  # as Little Golem ends a game
                cell = points.get(move[1].strip().lower())
                yield NOT_A_MOVE if cell is None else _MOVES[move[0]] * go.KIND + cell, move


@functools.cache
def _points(size: int) -> dict[bytes, int]:
    passes = {b"": size * size} | ({b"tt": size * size} if size <= 19 else {})
    return passes | {bytes([97 + c // size, 97 + c % size]): c for c in range(size * size)}


def _source(tree: Tree, steps: list[tuple[int, Property]], action: int) -> tuple[int, str]:
    key, value, offset = steps[action][1]
    return tree.line_at(offset), f"{key.decode()}[{value.decode(errors='replace')}]"


def _komi(stated: str) -> float | None:
    """Some servers write 750 for 7.5, or count in stones, where 3.75 (or 375) is worth 7.5."""
    if not re.fullmatch(r"[-+]?\d{1,4}([.,]\d*)?", stated, re.ASCII):
        return None
    komi = float(stated.replace(",", "."))
    if 200 <= abs(komi) <= 1000 and komi % 25 == 0:
        komi = 7.0 if komi == 350 else komi / 100
    if abs(komi) >= _MOST_KOMI and komi.is_integer():
        return None
    return 2 * komi if komi % 0.5 == 0.25 else komi


def _handicap(facts: dict[str, str]) -> int:
    return int(facts["HA"]) if re.fullmatch(r"\d{1,3}", facts.get("HA", ""), re.ASCII) else 0


def _is_from_fox(tree: Tree) -> bool:
    return any(key == b"AP" and value.startswith(_FOX) for key, value, _ in tree.nodes[0])


def _score(result: str) -> float:
    result = result.upper()
    if re.match(r"(B|W|BLACK|WHITE)\s*(\+|$)", result):
        return BLACK if result[0] == "B" else WHITE
    return 0 if result in ("0", "DRAW", "JIGO") else math.nan


def _is_sgf(head: Head) -> bool:
    return bool(re.match(r"\(\s*;", "".join(head.lines)))


FORMAT = Format(read, _is_sgf, endings=(".sgf",), file_per_game=True)
