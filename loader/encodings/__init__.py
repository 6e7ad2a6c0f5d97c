"""The encodings, which turn positions into a model's inputs, and how one is found by name."""

from loader.encodings.base import BackendEncoding
from loader.encodings.boards import Boards, Cells
from loader.encodings.breakthrough import BreakthroughAttacks, BreakthroughPerspective
from loader.encodings.custom import Custom, Encoding
from loader.encodings.lc0 import Lc0
from loader.encodings.othello import OthelloFeatures, OthelloPatterns
from loader.encodings.planes import Planes
from loader.errors import UsageError, check_choice
from loader.games import GAMES, Game

_KINDS: tuple[type[BackendEncoding], ...] = (
    Planes,
    Boards,
    Cells,
    OthelloPatterns,
    OthelloFeatures,
    BreakthroughAttacks,
    BreakthroughPerspective,
    Lc0,
)
ENCODINGS = {kind.name: kind for kind in _KINDS}

# What a user may pass as `encoding=`: a name, a built-in encoding with options, or their own.
AnyEncoding = str | BackendEncoding | Encoding


def find_encoding(encoding: AnyEncoding, game: Game) -> BackendEncoding:
    """Return what a user passed as `encoding=` in the form that backends run, not yet bound.

    Raises a `UsageError` if there is no such encoding, or if it is for another game.
    """
    if isinstance(encoding, Encoding):
        return Custom(encoding)
    if isinstance(encoding, type):
        raise UsageError(f"encoding must be an instance: {encoding.__name__}(), not the class.")
    if not isinstance(encoding, BackendEncoding):
        check_choice("encoding", encoding, ENCODINGS)
        encoding = ENCODINGS[encoding]()
    # A user's game may have any name, and a padded board is not the game's own.
    is_built_in = game.has_rules and game.board_size in GAMES[game.name].sizes
    games = (None, game.name) if is_built_in else (None,)
    if encoding.game not in games:
        fitting = [name for name, kind in ENCODINGS.items() if kind.game in games]
        raise UsageError(
            f"That encoding is for {encoding.game}, but the game is {game.description}. "
            f"Use one of {', '.join(fitting)}."
        )
    return encoding
