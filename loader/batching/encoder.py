"""`Encoder`: the one way from positions to a model's inputs, and to a whole `Batch`.

Stored positions go through three steps, for a feed, a lookup and records alike:

1. `prepared` adds the columns that are not stored, such as the legal moves, and pads the board.
2. A `backend` gathers and turns the samples. The caller says which, as a `Segment`.
3. The backend gives their history bits to the encoding, and their columns to an `Assembler`.

Games in progress have no labels, so `inputs` takes their history bits straight to the encoding.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader.batching.assembler import Assembler
from loader.batching.backends.base import Backend
from loader.batching.batch import Batch
from loader.batching.options import Options
from loader.dataset.split import Split
from loader.encodings import find_encoding
from loader.encodings.base import BackendEncoding, OutputSpec, Tensors
from loader.encodings.observations import Observations
from loader.errors import UsageError
from loader.games import WHITE, Game
from loader.games.game import Orientations
from loader.games.moves import checked_variant
from loader.table.legal import legal_bits
from loader.table.observations import observed
from loader.table.padding import Padding
from loader.table.positions import Positions
from loader.table.schema import HISTORY_LENGTH, STORED_LEGAL, ColumnType, ColumnTypes, Turns
from loader.table.turning import Turning

_CPU = torch.device("cpu")
_MOST_SYMMETRIES = 256  # A sample's is one byte.
_MOST_BACKENDS = 8  # Each set of columns has its own, and a run may keep gaining columns.
# For so few, one copy of the finished inputs is quicker than launching a device's kernels.
_FEW_POSITIONS = 16


class Encoder:
    """Makes batches with these options. It refuses those that do not fit the games.

    It touches no device until it encodes, so it may be made before a fork or before a rank has
    chosen its card.

    Args:
        games: One, or with `pad_to` several that have the same frame.

    Attributes:
        game: That of the batches: with `pad_to`, the frame.
    """

    def __init__(self, options: Options, *games: Game) -> None:
        self.options, self.games = options, games
        self.game = games[0].framed(options.pad_to) if options.pad_to else games[0]
        if sum(len(game.cell_maps) for game in games) > _MOST_SYMMETRIES:
            raise UsageError(
                f"The boards of a mixture may have {_MOST_SYMMETRIES} symmetries in all, and "
                f"these {len(games)} have more. Mix fewer."
            )
        if isinstance(options.legal, str):
            for game in games:
                checked_variant(game, "legal", options.legal)
        self.encoding = find_encoding(options.encoding, self.game)
        self._history = min(options.history, self.encoding.history_length)
        self._bound: dict[torch.device, BackendEncoding] = {}
        self._backends: dict[Hashable, Backend] = {}
        self._origins: dict[torch.device, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.options, *self.games)  # What is on a device stays in this process.

    def check(self, split: Split) -> None:
        """Refuse a split that cannot give what the options ask for."""
        self.check_stored(split.types, split.game, split.root)

    def check_stored(self, stored: ColumnTypes, game: Game, holder: object) -> None:
        """The same for any tables with the `stored` columns. `holder` says where they are."""
        can_give_them = game.has_rules or "has_legal" in stored
        if self.options.legal and stored and not can_give_them:
            raise UsageError(
                f"{holder} has no legal moves stored, and the rules of {game} are your "
                "own. Write the games with add_game(legal=...), or leave out legal=True."
            )
        if seen := observed(stored, game):
            Observations(self.bound(_CPU), seen)  # This refuses what they cannot be served as.

    def types(self, stored: ColumnTypes, game: Game) -> dict[str, ColumnType]:
        """The columns that a backend takes from a table with the `stored` ones, once `prepared`."""
        types = {name: held for name, held in stored.items() if name not in STORED_LEGAL}
        some_lack_legal_moves = "has_legal" in types and types["has_legal"].constant is None
        if not (self.options.legal and some_lack_legal_moves):
            types.pop("has_legal", None)
        if "has_next" in types:  # Older data lacks this flag, and `astype` fills it in.
            types.setdefault("has_next_value", types["has_next"])
        if self.options.legal:
            types["legal"] = ColumnType("uint8", (math.ceil(game.num_moves / 8),))
        if self.options.pad_to:
            types["board_number"] = ColumnType("uint8", constant=self.games.index(game))
        if game.shape != self.game.shape:
            types = Padding(game, self.game).types(types)
        return types

    def prepared(self, table: Positions, game: Game) -> Positions:
        """A stored table of that game, with at least the columns of `types`."""
        if legal := self.options.legal:
            variant = legal if isinstance(legal, str) else None
            table = table.with_columns(legal=legal_bits(table, game, variant))
        if self.options.pad_to:
            table = table.with_columns(board_number=np.array(self.games.index(game), np.uint8))
        if game.shape != self.game.shape:
            table = Padding(game, self.game).table(table.without(*STORED_LEGAL))
        return table

    @property
    def prepares(self) -> bool:
        """Whether `prepared` does anything."""
        return bool(self.options.legal or self.options.pad_to)

    def symmetries(self, game: Game) -> range:
        """Which of the backend's `Orientations` are those of that game."""
        first = sum(len(earlier.cell_maps) for earlier in self.games[: self.games.index(game)])
        return range(first, first + len(game.cell_maps))

    def input_shape(self, types: ColumnTypes) -> tuple[int, ...]:
        """The shape of one sample's inputs. A user's encoding shows it by encoding zeros."""
        seen = observed(types, self.game)
        shape = seen.shape if seen else self.encoding.shape(self.game)
        if not self.encoding.users_code:
            return shape
        needed = {}
        if self.encoding.needs:
            assembler = Assembler(self.bound(_CPU), types)
            zeros = {name: np.zeros((2, *s.shape), s.dtype) for name, s in assembler.served.items()}
            needed = assembler.needed(assembler.named(zeros))
        planes = torch.zeros(2, *shape, device="cpu")
        return tuple(self.encoding.from_planes(planes, needed).shape[1:])

    def bound(self, device: torch.device | None = None) -> BackendEncoding:
        """The encoding with its tables on that device, by default the one of the options."""
        options, device = self.options, device or self.options.device
        if device.type == "cuda" and device.index is None:  # Other threads have their own current.
            device = torch.device("cuda", torch.cuda.current_device())
        if device not in self._bound:
            boards = self.games if options.pad_to else ()
            output = OutputSpec(self.game, device, options.dtype, options.channels_last, boards)
            self._bound[device] = self.encoding.bound(output)
        return self._bound[device]

    def backend(
        self, types: ColumnTypes, first_batch: Callable[[Backend], Batch] | None
    ) -> Backend:
        """The backend for tables of these types. A new one is `verified` on any `first_batch`."""
        encoding = self.bound()
        key = (encoding.output.device, *types.items())
        if not (backend := self._backends.get(key)):
            if len(self._backends) >= _MOST_BACKENDS:
                self._backends.clear()
            if seen := observed(types, self.game):
                encoding = Observations(encoding, seen)
            assembler = Assembler(encoding, types, self.options.augment)
            backend = self.options.backend(assembler, self._history)
            if first_batch:
                backend = backend.verified(first_batch)
            self._backends[key] = backend
        return backend

    def inputs(self, history: np.ndarray, to_play: np.ndarray, needed: Tensors) -> Tensor:
        """The inputs of B positions of the first game, with no symmetry.

        Args:
            history: Their history bits on the game's own board, neither padded nor turned.
            to_play: int64 (B,).
            needed: What the bound encoding `needs`, on the host.
        """
        game, count = self.games[0], len(history)
        if not count:  # Encoding one empty board gives the shape and the dtype.
            needed = {name: each.new_zeros(1, *each.shape[1:]) for name, each in needed.items()}
            empty = np.zeros((1, 2, game.layer_cells), np.uint8)
            return self.inputs(empty, np.ones(1, np.int64), needed)[:0]
        if self._history < HISTORY_LENGTH:
            history = history & (1 << self._history) - 1
        if game.shape != self.game.shape:
            history = Padding(game, self.game).by_cell(history.reshape(count, -1, *game.shape))
        if not self._turning.cells_stay:
            history = history.reshape(count, -1, *self.game.shape)
            unturned = np.zeros(count, np.uint8)
            history = self._turning.items(history, Turns.CELLS, to_play, unturned, history.dtype)
        history, device = history.reshape(count, 2, -1), self.options.device

        if device.type == "cpu":
            return self.bound().on_host(history, to_play, needed)
        if count <= _FEW_POSITIONS and not self.encoding.users_code:  # That must run on `device`.
            return self.bound(_CPU).on_host(history, to_play, needed).to(device)
        bits, sides = (torch.from_numpy(array).to(device) for array in (history, to_play))
        needed = {name: values.to(device) for name, values in needed.items()}
        return self.bound().on_device(bits, sides, needed)

    def inputs_on_device(self, history: Tensor, to_play: Tensor, needed: Tensors) -> Tensor:
        """`inputs` for tensors that are on the device already. The host never waits for it."""
        game = self.games[0]
        if self._history < HISTORY_LENGTH:
            history = history & (1 << self._history) - 1
        if game.shape != self.game.shape:
            (height, width), size = game.shape, self.game.size
            layers = history.unflatten(2, (game.piece_kinds, height, width))
            padding = (0, size - width, 0, size - height)
            history = torch.nn.functional.pad(layers, padding).flatten(2)
        encoding = self.bound()
        if not self._turning.cells_stay:
            if (device := encoding.output.device) not in self._origins:
                origins = self._turning.inverse.cells.astype(np.int64)
                self._origins[device] = encoding.output.constant(origins)
            by_sample = self._origins[device][(to_play == WHITE).long()]  # (B, 1, K·H·W)
            history = history.gather(2, by_sample.expand_as(history))
        return encoding.on_device(history, to_play, needed)

    def legal(self, bits: np.ndarray, to_play: np.ndarray) -> Tensor:
        """bool (B, num_moves) as a batch has it, from uint8 (B, bytes) with a bit for each move."""
        if self.games[0].shape != self.game.shape:
            bits = Padding(self.games[0], self.game).move_bits(bits)
        flags = self._turning.flags(bits, to_play, np.zeros(len(bits), np.uint8))
        return torch.from_numpy(flags).to(self.options.device)

    @functools.cached_property
    def _turning(self) -> Turning:
        """Each side's view, and the encoding's own frame, with no symmetry."""
        cells, moves = self.bound(_CPU).orientations()
        return Turning(Orientations(cells[:, :1].copy(), moves[:, :1].copy()))


def shared_encoder(options: Options, *games: Game) -> Encoder:
    """An encoder for a function that is called again and again, with its tables and buffers."""
    make = _recent_encoder if isinstance(options.encoding, Hashable) else Encoder
    return make(options, *games)


_recent_encoder = functools.lru_cache(maxsize=16)(Encoder)
