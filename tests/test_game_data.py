"""`Game` is plain data, and code outside a game's own file goes by its facts, not its name."""

import ast
import dataclasses
import pickle

import numpy as np
import pytest

import loader
from loader.games import GAMES, Game, Go
from tests.helpers import ROOT

NAMES_OF_CLASSES = {rules.__name__: name for name, rules in GAMES.items()}
# Code that serves only these games may check that it was given one of them.
MAY_TEST_FOR = {f"loader/games/{name}.py": {name} for name in GAMES} | {
    "loader/readers/katago.py": {"gomoku"},
    "loader/readers/move_lines.py": {"gomoku", "othello"},
    "loader/readers/tables/__init__.py": {"chess"},
    "loader/readers/tables/cell_positions.py": {"gomoku"},
    "loader/readers/tables/chess_lines.py": {"chess"},
    "loader/readers/tables/other_games.py": {"breakthrough", "go"},
    "loader/readers/tables/plan.py": {"chess", "go"},
    "loader/readers/pgn.py": {"breakthrough"},
    "loader/readers/pgn_recognition.py": {"breakthrough", "chess", "othello"},
    "jobs/predict.py": {"gomoku"},
}


def connect_four(**changes):
    cells, columns = np.arange(42, dtype=np.int16).reshape(6, 7), np.arange(7, dtype=np.int16)
    facts = {
        "name": "connect-four",
        "shape": (6, 7),
        "num_moves": 7,
        "layout": "changes",
        "cell_maps": np.stack([cells.ravel(), cells[:, ::-1].ravel()]),
        "move_maps": np.stack([columns, columns[::-1]]),
    }
    return Game(**facts | changes)


@pytest.mark.parametrize(
    ("name", "count"), [("gomoku", 8), ("go", 8), ("othello", 8), ("breakthrough", 2)]
)
def test_a_games_symmetries(name, count):
    game = GAMES[name].describe(8)
    for maps, size in ((game.cell_maps, 64), (game.move_maps, game.num_moves)):
        assert len({tuple(each) for each in maps}) == count
        assert (np.sort(maps) == np.arange(size)).all()


def test_a_game_can_be_described_without_its_rules():
    game = connect_four()
    assert (str(game), game.num_cells) == ("connect-four 6×7", 42)
    with pytest.raises(loader.UsageError, match="square"):
        _ = game.size
    with pytest.raises(dataclasses.FrozenInstanceError):
        game.num_moves = 8


def test_games_are_equal_by_their_facts_and_tables():
    game = connect_four()
    assert len({game, connect_four()}) == 1
    assert game != connect_four(move_maps=game.move_maps[[0, 0]])
    assert game != connect_four(unknown_extras={"komi": np.float32(0)})
    assert Go.describe(9) != Go.describe(13)


@pytest.mark.parametrize("name", GAMES)
def test_a_pickled_game_is_equal_and_holds_no_rules(name):
    game = GAMES[name].describe(8)
    pickled = pickle.dumps(game)
    assert len({game, pickle.loads(pickled)}) == 1
    assert f"loader.games.{name}".encode() not in pickled


def games_named(node):
    """The games that an expression such as "go", Go, Go.name or ("go", "gomoku") stands for."""
    match node:
        case ast.Constant(value=str(name)) if name in GAMES:
            return {name}
        case ast.Name(id=name) | ast.Attribute(attr=name) if name in NAMES_OF_CLASSES:
            return {NAMES_OF_CLASSES[name]}
        case ast.Attribute(value=owner, attr="name") | ast.Attribute(value=ast.Call() as owner):
            return games_named(owner)
        case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.Set(elts=parts):
            return set().union(*map(games_named, parts))
        case ast.BinOp(left=left, right=right):
            return games_named(left) | games_named(right)
        case ast.Call(func=ast.Name(id="type"), args=[ast.Name(id="game" | "rules")]):
            return set(GAMES)
    return set()


def games_tested_for(source):
    """The games that this code singles out, in a comparison, a `match` or a table by name."""
    operands = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare():
                operands += [node.left, *node.comparators]
            case ast.Call(func=ast.Name(id="isinstance" | "issubclass")):
                operands += node.args
            case ast.Dict():
                operands += node.keys
            case ast.MatchValue():
                operands.append(node.value)
            case ast.MatchClass():
                operands.append(node.cls)
    return set().union(*map(games_named, operands))


@pytest.mark.parametrize(
    "source",
    [
        'game.name == "go"',
        'game.name in ("go", "gomoku")',
        "wanted.game != Go.name",
        "kind is games.Go",
        "isinstance(rules, Go | Gomoku)",
        'SIZES = {"go": 19}',
        "type(rules).legal is Rules.legal",
        'match name:\n    case "go": pass',
    ],
)
def test_each_way_to_single_out_a_game_is_noticed(source):
    assert "go" in games_tested_for(source)


def test_no_code_asks_which_game_it_has():
    """If this fails, give `Game` a fact or `Rules` a method that says what the code needs."""
    found = {}
    for file in [*(ROOT / "loader").rglob("*.py"), *(ROOT / "jobs").rglob("*.py")]:
        name = file.relative_to(ROOT).as_posix()
        if games := games_tested_for(file.read_text()) - MAY_TEST_FOR.get(name, set()):
            found[name] = games
    assert found == {}
