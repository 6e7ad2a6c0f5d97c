"""SGF games of Go and Gomoku: the main line, with set-up stones and any of KataGo's values."""

import functools
import itertools
import re
from collections.abc import Iterator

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
from loader.readers.sgf_syntax import Tree, trees

LIKE_GOMOKU = Count("Go games that look like Gomoku")

_GO_NUMBER, _GOMOKU_NUMBER = "1", "4"  # as the property GM has them
_GAMES: dict[str, type[Rules]] = {_GO_NUMBER: Go, _GOMOKU_NUMBER: Gomoku}
_NUMBERS = {rules.name: number for number, rules in _GAMES.items()}
_SET_UP = {b"AE": go.CLEAR, b"AB": go.ADD_BLACK, b"AW": go.ADD_WHITE}
_MOVES = {b"B": go.BLACK_MOVE, b"W": go.WHITE_MOVE}
# White's chances of a win, a loss and no result, the score, and the visits.
_KATAGO_COMMENT = re.compile(rb"([01]\.\d++) ([01]\.\d++) [01]\.\d++ -?\d++\.\d++ v=\d")

Property = tuple[bytes, bytes, int]
Steps = tuple[list[int], list[Property]]  # Go's actions, and the property behind each


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    head = stream.read(256)
    found = not head.strip()
    for tree in trees(text.Rewound(head, stream), name):
        found = True
        yield from _game(tree, name, wanted) if isinstance(tree, Tree) else [tree]
    if not found:
        yield Reject(name, 1, head.decode(errors="replace"), "the file holds no SGF game")


def _game(tree: Tree, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    facts = Facts(tree)
    number = facts["GM"] or _NUMBERS.get(wanted.game or "", _GO_NUMBER)
    number = _NUMBERS.get(wanted.read_as or "", number)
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

    actions, properties = _steps(tree, game.size, name)
    source = functools.partial(_source, tree, properties)
    record = Record(name, game, actions, source, facts.score, line=tree.line, players=facts.players)
    record.by_move = _search_values(tree)
    problem = _syntax_problem(tree)
    if problem and tree.unclosed:
        message = "the game lacks its last parenthesis, so it may be cut short"
        yield Diagnostic(name, problem[0], message)
        problem = None

    if number == _GO_NUMBER:
        if actions and actions[0] // go.KIND == go.WHITE_MOVE and facts.handicap > 1:
            reason = "the handicap stones are not given, so every board would be wrong"
            yield Reject(name, tree.line, f"HA[{facts['HA']}]", reason)
            return
        komi, in_turn = facts.komi, _moves_in_turn(actions, game)
        record.extras = {"komi": np.float32(komi or 0), "has_komi": np.bool_(komi is not None)}
        record.may_be_gomoku = not wanted.read_as and len(set(in_turn)) == len(actions) > 0
        if record.may_be_gomoku and _looks_like_gomoku(in_turn, game, facts):
            yield LIKE_GOMOKU
    else:
        turns = len(_moves_in_turn(actions, game))
        if actions[turns : turns + 1] == [turns % 2 * go.KIND + game.num_cells]:
            actions = actions[:turns]
            yield PASSED
        odd = next((t for t, a in enumerate(actions) if a >= 0 and a // go.KIND != t % 2), None)
        if odd is not None:
            reason = "Gomoku is read only as moves in turn, from Black on, with no set-up stones"
            problem = (*source(odd), reason)
        record.actions = [action % go.KIND if action >= 0 else action for action in actions[:odd]]
        record.extras = {"rule": np.uint8(facts.rule)}
    if problem:
        yield Reject(name, problem[0], problem[1], f"{problem[2]}; the game is kept up to there")
    yield record


def _syntax_problem(tree: Tree) -> tuple[int, str, str] | None:
    """Its line, its text and the reason."""
    if tree.fault is None:
        return None
    rest = tree.source[tree.fault :].lstrip()
    line = tree.line_at(len(tree.source) - len(rest))
    return line, rest[:40].decode(errors="replace"), "the SGF is malformed or cut short"


def _moves_in_turn(actions: list[int], game: Game) -> list[int]:
    """The cells played from Black on, up to the first pass, set-up stone or move out of turn."""
    cells = (action - turn % 2 * go.KIND for turn, action in enumerate(actions))
    return list(itertools.takewhile(range(game.num_cells).__contains__, cells))


def _looks_like_gomoku(moves: list[int], game: Game, facts: Facts) -> bool:
    """It ends with its first five in a row; or it has none, on Gomoku's board with no komi."""
    five = first_five(np.array(moves), game.size)
    return five == len(moves) - 1 or (five < 0 and game.size == 15 and not facts.komi)


def _steps(tree: Tree, size: int, name: str) -> Steps:
    """Within a node, stones are set up before the move is played."""
    points = _points(size)
    actions: list[int] = []
    properties: list[Property] = []
    for node in tree.nodes:
        for stone in node:
            if stone[0] in _SET_UP and stone[1].strip():
                placed = _set_up(stone[0], stone[1].strip()[:8], size)
                actions += placed
                properties += [stone] * len(placed)
                if len(actions) > MAX_MOVES:
                    raise text.long_game(name, tree.line)
        for move in node:
            if _is_move(move):
                cell = points.get(move[1].strip().lower())
                actions.append(NOT_A_MOVE if cell is None else _MOVES[move[0]] * go.KIND + cell)
                properties.append(move)
    if len(actions) > MAX_MOVES:
        raise text.long_game(name, tree.line)
    return actions, properties


def _is_move(stated: Property) -> bool:
    return stated[0] in _MOVES and stated[1] != b"resign"  # as Little Golem ends a game


@functools.lru_cache(maxsize=1024)
def _set_up(name: bytes, value: bytes, size: int) -> list[int]:
    first, _, last = value.partition(b":")  # Two corners give a rectangle.
    corners = [_points(size).get(corner, NOT_A_MOVE) for corner in (first, last or first)]
    if not all(0 <= corner < size * size for corner in corners):
        return [NOT_A_MOVE]
    xs, ys = map(sorted, zip(*(divmod(corner, size) for corner in corners), strict=True))
    cells = itertools.product(range(xs[0], xs[1] + 1), range(ys[0], ys[1] + 1))
    return [_SET_UP[name] * go.KIND + x * size + y for x, y in cells]


@functools.cache
def _points(size: int) -> dict[bytes, int]:
    passes = {b"": size * size} | ({b"tt": size * size} if size <= 19 else {})
    return passes | {bytes([97 + c // size, 97 + c % size]): c for c in range(size * size)}


def _search_values(tree: Tree) -> Arrays:
    """KataGo notes with each move what its search made of the position before that move."""
    if b" v=" not in tree.source:
        return {}
    values = []
    for node in tree.nodes:
        notes = (_KATAGO_COMMENT.match(value) for key, value, _ in node if key == b"C")
        note = next(filter(None, notes), None)
        for_white = float(note[1]) - float(note[2]) if note else np.nan
        values += [for_white if move[0] == b"W" else -for_white for move in filter(_is_move, node)]
    known = np.abs(values) <= 1
    if not known.any():
        return {}
    return {"value": np.where(known, values, 0).astype(np.float32), "has_value": known}


def _source(tree: Tree, properties: list[Property], action: int) -> tuple[int, str]:
    key, value, offset = properties[action]
    return tree.line_at(offset), f"{key.decode()}[{value.decode(errors='replace')}]"


def _is_sgf(head: Head) -> bool:
    start = "".join(head.lines)
    # Othello's GGF looks much the same, but names its game in words.
    return bool(re.match(r"\(\s*+(;|[A-Z]{2}\[)", start)) and not re.search(r"GM\[[A-Za-z]", start)


FORMAT = Format("SGF (.sgf, .sgfs)", read, _is_sgf, endings=(".sgf", ".sgfs"), file_per_game=True)
