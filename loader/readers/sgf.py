"""SGF games of Go and Gomoku: the main line, with set-up stones and any of KataGo's values."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loader.dataset.table import Arrays
from loader.games import Game, Go, Gomoku, Rules, go
from loader.games.cells import MAX_SIZE
from loader.games.gomoku import first_five
from loader.games.rules import MAX_MOVES
from loader.readers import text
from loader.readers.events import Count, Diagnostic, Event, Reject
from loader.readers.format import Format, Head
from loader.readers.records import AS_GOMOKU, NOT_A_MOVE, PASSED, ReadOptions, Record, left_out
from loader.readers.sgf_facts import Facts
from loader.readers.sgf_syntax import Property, Tree, trees

LIKE_GOMOKU = Count("Go games that look like Gomoku")

_GO_NUMBER, _GOMOKU_NUMBER = "1", "4"  # as the property GM has them
_GAMES: dict[str, type[Rules]] = {_GO_NUMBER: Go, _GOMOKU_NUMBER: Gomoku}
_NUMBERS = {rules.name: number for number, rules in _GAMES.items()}
_SET_UP = {b"AE": go.CLEAR, b"AB": go.ADD_BLACK, b"AW": go.ADD_WHITE}
_MOVES = {b"B": go.BLACK_MOVE, b"W": go.WHITE_MOVE}
# White's chances of a win, a loss and no result, the score, and the visits.
_KATAGO_COMMENT = re.compile(rb"([01]\.\d++) ([01]\.\d++) [01]\.\d++ -?\d++\.\d++ v=\d")


class _Problem(NamedTuple):
    """Where and why the rest of a game cannot be read."""

    line: int
    text: str
    reason: str


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    head = stream.read(256)
    found_any = False
    for tree in trees(text.Rewound(head, stream), name):
        found_any = True
        if isinstance(tree, Reject):
            yield tree
        else:
            yield from _read_game(tree, name, wanted)
    if head.strip() and not found_any:
        yield Reject(name, 1, head.decode(errors="replace"), "the file holds no SGF game")


def _read_game(tree: Tree, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    facts = Facts(tree)
    number = _game_number(facts, wanted)
    if number not in _GAMES:
        yield Count(f"SGF games passed over, being marked as neither Go nor Gomoku ({AS_GOMOKU})")
        return
    rules = _GAMES[number]
    size = re.fullmatch(r"(\d{1,2})(:\1)?", facts["SZ"] or str(rules.usual_size), re.ASCII)
    if not size or not 2 <= int(size[1]) <= MAX_SIZE:
        if wanted.size and re.fullmatch(r"\d+(:\d+)?", facts["SZ"]):
            yield Count("games on boards that are not square, or too large, left out by --size")
        else:
            reason = f"the board is not a square of 2 to {MAX_SIZE} lines (--size leaves such out)"
            yield Reject(name, tree.line, f"SZ[{facts['SZ']}]", reason)
        return
    game = rules.describe(int(size[1]))
    if not wanted.admits(game):
        yield left_out(game, wanted)
        return
    if not (facts["GM"] or wanted.read_as):
        yield Count(
            f"SGF games that name no game, read as --game {game.name}"
            if wanted.game
            else f"SGF games read as Go, since they name no game ({AS_GOMOKU})"
        )

    actions, properties = _actions(tree, game.size, name)
    source = functools.partial(_source, tree, properties)
    record = Record(name, game, actions, source, facts.score, line=tree.line, players=facts.players)
    record.by_move = _search_values(tree)
    problem = _syntax_problem(tree)
    if problem and tree.unclosed:
        message = "the game lacks its last parenthesis, so it may be cut short"
        yield Diagnostic(name, problem.line, message)
        problem = None

    in_turn = _moves_in_turn(actions, game)
    if number == _GO_NUMBER:
        if actions and actions[0] // go.ACTION_STEP == go.WHITE_MOVE and facts.handicap > 1:
            reason = "the handicap stones are not given, so every board would be wrong"
            yield Reject(name, tree.line, f"HA[{facts['HA']}]", reason)
            return
        komi = facts.komi
        record.extras = {"komi": np.float32(komi or 0), "has_komi": np.bool_(komi is not None)}
        # In Gomoku all moves are in turn, and no cell is played twice.
        record.may_be_gomoku = not wanted.read_as and len(set(in_turn)) == len(actions) > 0
        if record.may_be_gomoku and _looks_like_gomoku(in_turn, game, facts):
            yield LIKE_GOMOKU
    else:
        turns = len(in_turn)
        if turns < len(actions) and actions[turns] == _move_at(turns, game.num_cells):  # a pass
            actions = actions[:turns]
            yield PASSED
        stop = _first_out_of_turn(actions)
        if stop is not None:
            reason = "Gomoku is read only as moves in turn, from Black on, with no set-up stones"
            problem = _Problem(*source(stop), reason)
        # Gomoku's actions are bare cells.
        record.actions = [a % go.ACTION_STEP if a >= 0 else NOT_A_MOVE for a in actions[:stop]]
        record.extras = {"rule": np.uint8(facts.rule)}
    if problem:
        reason = f"{problem.reason}; the game is kept up to there"
        yield Reject(name, problem.line, problem.text, reason)
    yield record


def _game_number(facts: Facts, wanted: ReadOptions) -> str:
    """The value of GM to go by: --read-as comes first, then the file, then --game, then Go."""
    if wanted.read_as in _NUMBERS:
        return _NUMBERS[wanted.read_as]
    return facts["GM"] or _NUMBERS.get(wanted.game or "", _GO_NUMBER)


def _syntax_problem(tree: Tree) -> _Problem | None:
    if tree.fault is None:
        return None
    rest = tree.source[tree.fault :].lstrip()
    line = tree.line_at(len(tree.source) - len(rest))
    return _Problem(line, rest[:40].decode(errors="replace"), "the SGF is malformed or cut short")


def _move_at(turn: int, cell: int) -> int:
    """Go's action for playing this cell on this turn, when Black starts and the sides alternate."""
    kind = go.WHITE_MOVE if turn % 2 else go.BLACK_MOVE
    return kind * go.ACTION_STEP + cell


def _moves_in_turn(actions: list[int], game: Game) -> list[int]:
    """The cells played from Black on, up to the first pass, set-up stone or move out of turn."""
    cells, area = [], game.num_cells
    for action, first_cell in zip(actions, itertools.cycle([_move_at(0, 0), _move_at(1, 0)])):
        if not 0 <= action - first_cell < area:
            break
        cells.append(action - first_cell)
    return cells


def _first_out_of_turn(actions: list[int]) -> int | None:
    """The index of the first set-up stone, or move by the side whose turn it is not."""
    for turn, action in enumerate(actions):
        if action >= 0 and action // go.ACTION_STEP != turn % 2:
            return turn
    return None


def _looks_like_gomoku(moves: list[int], game: Game, facts: Facts) -> bool:
    """It ends with its first five in a row; or it has none, on Gomoku's board with no komi."""
    five = first_five(np.array(moves), game.size)
    if five >= 0:
        return five == len(moves) - 1
    return game.size == Gomoku.usual_size and not facts.komi


def _actions(tree: Tree, size: int, name: str) -> tuple[list[int], list[Property]]:
    """The main line as Go's actions, and the property that each of them came from."""
    points = _points(size)
    actions: list[int] = []
    properties: list[Property] = []
    for node in tree.nodes:
        for stated in node:  # Within a node, stones are set up before the move is played.
            key, value, _ = stated
            if key in _SET_UP and value.strip():
                placed = _set_up(key, value.strip()[:8], size)
                actions += placed
                properties += [stated] * len(placed)
                if len(actions) > MAX_MOVES:
                    raise text.long_game(name, tree.line)
        for stated in node:
            key, value, _ = stated
            if _is_move(key, value):
                cell = points.get(value.strip().lower())
                actions.append(NOT_A_MOVE if cell is None else _MOVES[key] * go.ACTION_STEP + cell)
                properties.append(stated)
    if len(actions) > MAX_MOVES:
        raise text.long_game(name, tree.line)
    return actions, properties


def _is_move(key: bytes, value: bytes) -> bool:
    return key in _MOVES and value != b"resign"  # as Little Golem ends a game


@functools.lru_cache(maxsize=1024)
def _set_up(key: bytes, value: bytes, size: int) -> list[int]:
    """The actions for a point such as AB[cd], or for a rectangle such as AB[cd:ef]."""
    first, _, last = value.partition(b":")
    corners = [_points(size).get(corner, NOT_A_MOVE) for corner in (first, last or first)]
    if not all(0 <= corner < size * size for corner in corners):
        return [NOT_A_MOVE]
    left, right = sorted(corner // size for corner in corners)
    top, bottom = sorted(corner % size for corner in corners)
    cells = itertools.product(range(left, right + 1), range(top, bottom + 1))
    return [_SET_UP[key] * go.ACTION_STEP + x * size + y for x, y in cells]


@functools.cache
def _points(size: int) -> dict[bytes, int]:
    """The cell for each pair of letters, and N·N for each way to write a pass."""
    area, a = size * size, ord("a")
    points = {bytes([a + cell // size, a + cell % size]): cell for cell in range(area)}
    points[b""] = area
    if size <= 19:
        points[b"tt"] = area
    return points


def _search_values(tree: Tree) -> Arrays:
    """The columns `value` and `has_value`, if KataGo noted its search's value with the moves."""
    if b" v=" not in tree.source:
        return {}
    values = []
    for node in tree.nodes:
        for_white = _value_for_white(node)
        for key, value, _ in node:
            if _is_move(key, value):
                values.append(for_white if key == b"W" else -for_white)
    known = np.abs(values) <= 1
    if not known.any():
        return {}
    return {"value": np.where(known, values, 0).astype(np.float32), "has_value": known}


def _value_for_white(node: list[Property]) -> float:
    """Of the position before the node's move, or NaN."""
    for key, value, _ in node:
        if key == b"C" and (chances := _KATAGO_COMMENT.match(value)):
            return float(chances[1]) - float(chances[2])
    return np.nan


def _source(tree: Tree, properties: list[Property], action: int) -> tuple[int, str]:
    key, value, offset = properties[action]
    return tree.line_at(offset), f"{key.decode()}[{value.decode(errors='replace')}]"


def _is_sgf(head: Head) -> bool:
    start = "".join(head.lines)
    # Othello's GGF looks much the same, but names its game in words.
    return bool(re.match(r"\(\s*+(;|[A-Z]{2}\[)", start)) and not re.search(r"GM\[[A-Za-z]", start)


FORMAT = Format("SGF (.sgf, .sgfs)", read, _is_sgf, endings=(".sgf", ".sgfs"), file_per_game=True)
