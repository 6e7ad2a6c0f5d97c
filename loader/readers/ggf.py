"""Othello in GGF, as the GGS server and NBoard write it: SGF's syntax, with a single node."""

import functools
import math
import re
from collections.abc import Iterator

from loader.games import Othello
from loader.readers import text
from loader.readers.events import Count, Event, Reject
from loader.readers.format import Format, Head
from loader.readers.move_lines import OTHELLO_PASSES, cell_numbers
from loader.readers.records import NOT_A_MOVE, OTHER_START, ReadOptions, Record, left_out
from loader.readers.sgf_facts import Facts
from loader.readers.sgf_syntax import Tree, trees, whole_trees
from loader.table.origins import Players

NAMES = ("othello", "reversi")  # as GM has them
GAME = Othello.describe(8)

_START = re.compile(r"\(;\s*+GM\[(othello|reversi)\]", re.IGNORECASE)
_USUAL_BOARD = f"8{'-' * 27}O*{'-' * 6}*O{'-' * 27}*"  # the size, the cells and the side to move
_OTHER_GAMES = Count("GGF games passed over, being anti-Othello, on other boards, or other games")


def read(stream: text.Stream, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    for tree in trees(stream, name):
        if isinstance(tree, Reject):
            yield tree
        else:
            yield from _read_game(tree, name, wanted)


def _read_game(tree: Tree, name: str, wanted: ReadOptions) -> Iterator[Record | Event]:
    facts = Facts(tree)
    board = "".join(facts["BO"].upper().replace("X", "*").split()) or _USUAL_BOARD
    is_anti = "a" in facts["TY"].lower()  # The side with fewer discs wins.
    if (facts["GM"].lower() or NAMES[0]) not in NAMES or is_anti or not re.match(r"8\D", board):
        yield _OTHER_GAMES
        return
    if not wanted.admits(GAME):
        yield left_out(GAME, wanted)
        return
    if board != _USUAL_BOARD:
        yield Reject(name, tree.line, f"BO[{facts['BO']}]", OTHER_START)
        return
    if problem := tree.problem(name):
        yield problem

    cells = cell_numbers(GAME.size)
    actions, properties = [], []
    for node in tree.nodes:
        for stated in node:
            key, value, _ = stated
            # An evaluation and a time may follow the move, as in B[d3/2.39/0.01].
            move = value.partition(b"/")[0].decode("latin-1").strip().lower()
            if key in (b"B", b"W") and move not in OTHELLO_PASSES:
                actions.append(cells.get(move, NOT_A_MOVE))
                properties.append(stated)
    players = Players(*map(facts.text, ("PB", "PW", "RB", "RW")))
    source = functools.partial(tree.quote, properties)
    score = _disc_difference(facts)
    yield Record(
        name, GAME, actions, source, score, line=tree.line, players=players, tag=facts.of_root
    )


def _disc_difference(facts: Facts) -> float:
    """For Black, or NaN to go by the last board.

    RE is no count of discs if it includes a komi, or ends in :r, :t or :s for a resignation, a
    timeout or an agreement.
    """
    stated = re.fullmatch(r"([-+]?\d\d?)(\.0*)?", facts["RE"], re.ASCII)
    has_komi = facts["KM"].strip("+-0.")
    if not stated or has_komi or abs(int(stated[1])) > GAME.num_cells:
        return math.nan
    return int(stated[1])


def _is_ggf(head: Head) -> bool:
    return bool(_START.search(head.text))


FORMAT = Format(
    "Othello in GGF (.ggf)",
    read,
    _is_ggf,
    endings=(".ggf",),
    shared_endings=(".txt",),
    whole_bytes=whole_trees,
)
