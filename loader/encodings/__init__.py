"""History bits → a model's inputs."""

from loader.encodings.base import Encoder
from loader.encodings.boards import Boards, Cells
from loader.encodings.breakthrough import BreakthroughAttacks, BreakthroughPerspective
from loader.encodings.custom import Custom, Encoding
from loader.encodings.othello import OthelloFeatures, OthelloPatterns
from loader.encodings.planes import Planes
from loader.errors import UsageError, check_choice
from loader.games import Game

_KINDS: tuple[type[Encoder], ...] = (
    Planes,
    Boards,
    Cells,
    OthelloPatterns,
    OthelloFeatures,
    BreakthroughAttacks,
    BreakthroughPerspective,
)
ENCODINGS = {kind.name: kind for kind in _KINDS}


AnyEncoding = (
    str | Encoder | Encoding
)  # what users give: a name, one of ours with options, or theirs


def find_encoding(encoding: AnyEncoding, game: Game) -> Encoder:
    if isinstance(encoding, Encoding):
        return Custom(encoding)
    if isinstance(encoding, type):
        raise UsageError(f"encoding must be an instance: {encoding.__name__}(), not the class.")
    if not isinstance(encoding, Encoder):
        check_choice("encoding", encoding, ENCODINGS)
        encoding = ENCODINGS[encoding]()
    if encoding.game not in (None, game.name):
        fitting = [name for name, kind in ENCODINGS.items() if kind.game in (None, game.name)]
        raise UsageError(
            f"That encoding is for {encoding.game}, but the game is {game.name}. "
            f"Use one of {', '.join(fitting)}."
        )
    return encoding
