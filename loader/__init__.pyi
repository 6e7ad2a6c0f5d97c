from .batch import Batch as Batch
from .conversion.driver import convert as convert
from .conversion.summary import Summary as Summary
from .encodings.breakthrough import BreakthroughAttacks as BreakthroughAttacks
from .encodings.breakthrough import BreakthroughPerspective as BreakthroughPerspective
from .encodings.breakthrough import breakthrough_changes as breakthrough_changes
from .encodings.encode import encode as encode
from .encodings.encode import encode_batch as encode_batch
from .encodings.othello import OthelloFeatures as OthelloFeatures
from .encodings.othello import OthelloPatterns as OthelloPatterns
from .errors import DataError as DataError
from .errors import LoaderError as LoaderError
from .errors import LoaderWarning as LoaderWarning
from .errors import StorageError as StorageError
from .errors import UsageError as UsageError
from .feed.collate import collate as collate
from .feed.feed import Feed as Feed
from .games.game import cell_name as cell_name
from .games.game import cell_number as cell_number
from .notation import board_str2steps as board_str2steps
from .notation import history_from_board as history_from_board
from .notation import history_from_moves as history_from_moves
from .notation import steps2board_str as steps2board_str

__version__: str
