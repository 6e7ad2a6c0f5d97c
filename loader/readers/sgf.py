"""SGF games of Go and Gomoku: the main line, with set-up stones and any of KataGo's values."""

import functools
import itertools
import re
from collections.abc import Iterator

import numpy as np

from loader.games import Game, Go, Gomoku, Rules, go
from loader.games.cells import MAX_SIZE
from loader.games.gomoku import first_five
from loader.games.rules import MAX_MOVES
from loader.readers import ggf, text
from loader.readers.events import Count, Event, LikeGomoku, Reject
from loader.readers.format import Format, Head
from loader.readers.records import AS_GOMOKU, NOT_A_MOVE, PASSED, ReadOptions, Record, left_out
from loader.readers.sgf_facts import Facts
from loader.readers.sgf_syntax import Property, Tree, trees, whole_trees
from loader.table.positions import Arrays

_GO_NUMBER, _OTHELLO_NUMBER, _GOMOKU_NUMBER = "1", "2", "4"  # as the property GM has them
_GAMES: dict[str, type[Rules]] = {_GO_NUMBER: Go, _GOMOKU_NUMBER: Gomoku}
_NUMBERS = {rules.name: number for number, rules in _GAMES.items()}
_SET_UP = {b"AE": go.CLEAR, b"AB": go.ADD_BLACK, b"AW": go.ADD_WHITE}
_MOVES = {b"B": go.BLACK_MOVE, b"W": go.WHITE_MOVE}
# White's chances of a win, a loss and no result, in Go the score, and the visits.
_KATAGO_COMMENT = re.compile(rb"([01]\.\d++) ([01]\.\d++) [01]\.\d++ (?:-?\d++\.\d++ )?v=\d")
_IMPOSED = b"opening move"  # c-gomoku-cli's comment
_MINIZERO_GAME = re.compile(r"[a-z]\w*_\d+x\d+")  # as GM
_OTHER_WAYS_TO_WIN = re.compile("vcnrule(?!NOVC)|firstpasswin1")  # in KataGomo's RU
_OTHER_WINS = Count("Gomoku games whose results follow KataGomo's vcnrule or firstpasswin")


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    for tree in trees(stream, name):
        if isinstance(tree, Reject):
            yield tree
        else:
            yield from _read_game(tree, name, wanted)


def _read_game(tree: Tree, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    facts = Facts(tree)
    number = _game_number(facts, wanted)
    if number not in _GAMES or _MINIZERO_GAME.fullmatch(facts["GM"]):
        yield _passed_over(facts["GM"])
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
    source = functools.partial(tree.quote, properties)
    record = Record(name, game, actions, source, facts.score, line=tree.line, players=facts.players)
    record.tag = facts.of_root
    record.by_move = _search_values(tree)
    if record.by_move or ".sgfs" in name[-9:].lower() or b"startTurnIdx" in tree.source:
        record.optional += ("value",)
    problem = tree.problem(name)

    in_turn = _moves_in_turn(actions, game)
    if number == _GO_NUMBER:
        if actions and actions[0] // go.ACTION_STEP == go.WHITE_MOVE and facts.handicap > 1:
            reason = "the handicap stones are not given, so every board would be wrong"
            yield Reject(name, tree.line, f"HA[{facts['HA']}]", reason)
            return
        komi = facts.komi
        record.extras = {"komi": np.float32(komi or 0), "has_komi": np.bool_(komi is not None)}
        record.by_move |= _scores(facts.margin, properties, game)
        record.optional += ("komi", "score")
        # In Gomoku all moves are in turn, and no cell is played twice.
        record.may_be_gomoku = not wanted.read_as and len(set(in_turn)) == len(actions) > 0
        if record.may_be_gomoku and _looks_like_gomoku(in_turn, game, facts):
            yield LikeGomoku(name)
    else:
        turns = len(in_turn)
        if turns < len(actions) and actions[turns] == _move_at(turns, game.num_cells):  # a pass
            actions = actions[:turns]
            yield PASSED
        stop = _first_out_of_turn(actions)
        if stop is not None:
            reason = "Gomoku is read only as moves in turn, from Black on, with no set-up stones"
            problem = Reject(name, *source(stop), f"{reason}; the game is kept up to there")
        # Gomoku's actions are bare cells.
        record.actions = [a % go.ACTION_STEP if a >= 0 else NOT_A_MOVE for a in actions[:stop]]
        record.extras = {"rule": np.uint8(facts.rule)}
        record.by_move |= _imposed_moves(tree)
        record.optional += ("rule",)
        if _OTHER_WAYS_TO_WIN.search(facts["RU"]):
            yield _OTHER_WINS
    if problem:
        yield problem
    yield record


def _game_number(facts: Facts, wanted: ReadOptions) -> str:
    """The value of GM to go by: --read-as comes first, then the file, then --game, then Go."""
    if wanted.read_as in _NUMBERS:
        return _NUMBERS[wanted.read_as]
    return facts["GM"] or _NUMBERS.get(wanted.game or "", _GO_NUMBER)


def _passed_over(marked: str) -> Count:
    """The count for a game whose GM is `marked`."""
    if _MINIZERO_GAME.fullmatch(marked):
        return Count("games passed over, being in MiniZero's own form of SGF, which is not read")
    if marked == _OTHELLO_NUMBER:
        return Count("games of Othello in SGF passed over (GGF, PGN and transcripts are read)")
    if marked.lower() in ggf.NAMES:
        return Count("games of Othello passed over, being GGF (name the files *.ggf to read them)")
    return Count(f"SGF games passed over, being marked as neither Go nor Gomoku ({AS_GOMOKU})")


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


def _scores(margin: float, properties: list[Property], game: Game) -> Arrays:
    """The columns `score` and `has_score`, from Black's lead or NaN."""
    is_known = abs(margin) <= 2 * game.num_cells  # Some programs write 999 for a forfeit.
    for_black = margin if is_known else 0
    # Adding 0 turns −0 into 0.
    by_key = {b"B": for_black + 0.0, b"W": -for_black + 0.0}
    scores = np.array([by_key[key] for key, _, _ in properties if key in by_key], np.float32)
    return {"score": scores, "has_score": np.full(len(scores), is_known)}


def _imposed_moves(tree: Tree) -> Arrays:
    """The column `opening`, if the game begins with moves that are marked as imposed."""
    if _IMPOSED not in tree.source:
        return {}
    marked = [
        any((key, value) == (b"C", _IMPOSED) for key, value, _ in node)
        for node in tree.nodes
        for key, value, _ in node
        if _is_move(key, value)
    ]
    return {"opening": np.logical_and.accumulate(marked)} if marked and marked[0] else {}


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


def _is_sgf(head: Head) -> bool:
    return bool(re.match(r"\(\s*+(;|[A-Z]{2}\[)", "".join(head.lines)))


FORMAT = Format(
    "SGF (.sgf, .sgfs)",
    read,
    _is_sgf,
    endings=(".sgf", ".sgfs"),
    file_per_game=True,
    whole_bytes=whole_trees,
)
