"""History bits → a model's inputs."""

from loader.encodings.base import Encoding
from loader.encodings.boards import Boards, Cells
from loader.encodings.breakthrough import BreakthroughAttacks, BreakthroughPerspective
from loader.encodings.othello import OthelloFeatures, OthelloPatterns
from loader.encodings.planes import Planes
from loader.errors import UsageError, check_choice
from loader.games import Game

_KINDS: tuple[type[Encoding], ...] = (
    Planes,
    Boards,
    Cells,
    OthelloPatterns,
    OthelloFeatures,
    BreakthroughAttacks,
    BreakthroughPerspective,
)
ENCODINGS = {kind.name: kind for kind in _KINDS}


def find_encoding(encoding: str | Encoding, game: Game) -> Encoding:
    if not isinstance(encoding, Encoding):
        check_choice("encoding", encoding, ENCODINGS)
        encoding = ENCODINGS[encoding]()
    if encoding.game not in (None, game.name):
        fitting = [name for name, kind in ENCODINGS.items() if kind.game in (None, game.name)]
        raise UsageError(
            f"That encoding is for {encoding.game}, but the game is {game.name}. "
            f"Use one of {', '.join(fitting)}."
        )
    return encoding
