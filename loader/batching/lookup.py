"""`Dataset`: any positions by their index, and where they came from."""

import html
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader.batching.batch import Batch
from loader.batching.encoder import Encoder
from loader.batching.options import Options
from loader.batching.resident import Resident, from_the_store, held
from loader.dataset.recovery import recover
from loader.dataset.snapshot import Snapshot
from loader.dataset.split import Split
from loader.dataset.tracing import Origin, Tracer
from loader.encodings import AnyEncoding
from loader.errors import UsageError, check_bool, check_int, printable
from loader.games import WHITE
from loader.games.spec import GameSpec, spec_of
from loader.progress import size_text
from loader.storage import TIMEOUT, PathLike, StoreOptions, locate
from loader.table.schema import HISTORY_LENGTH, Role, column, served_name


class Dataset:
    """One split of a dataset, for looking positions up. To train, use `Feed`.

    `data[indices]` takes what `batch.index` holds: a number, a list, an array, a slice or a mask.
    It gives a `Batch` of those positions, in that order and not augmented. `get` can turn them.

    Args:
        path: The dataset's folder or URL.
        split: "train" or "val".
        commit: Open a growing dataset at this commit, and not at its newest.
        resident: Read the whole split now, and keep it in the device's memory. Otherwise a
            lookup reads every block that it touches.
        encoding, history, device, dtype, channels_last, legal, pad_to, backend: As for `Feed`.
        timeout, retry_for, token: How a server is read, as for `Feed`.

    Example:
        >>> data = loader.Dataset("data/shards")
        >>> data[[5, 0, 7]].inputs.shape
        torch.Size([3, 17, 15, 15])
        >>> data.source(5).file.endswith(".board2action.txt")
        True
    """

    def __init__(
        self,
        path: PathLike,
        split: str = "train",
        *,
        encoding: AnyEncoding = "planes",
        history: int = HISTORY_LENGTH,
        device: torch.device | str | int = "cpu",
        dtype: torch.dtype = torch.float32,
        legal: bool | str = False,
        commit: int | None = None,
        timeout: float = TIMEOUT,
        retry_for: float | None = None,
        token: str | None = None,
        pad_to: int | None = None,
        resident: bool = False,
        channels_last: bool = False,
        backend: str | None = None,
    ) -> None:
        root = locate(path, StoreOptions(timeout, retry_for, token))
        if commit is None:
            recover(root)
        snapshot = Snapshot.open(root, None if commit is None else check_int("commit", commit))
        options = Options(
            encoding=encoding,
            history=history,
            device=device,
            dtype=dtype,
            legal=legal,
            pad_to=pad_to,
            channels_last=channels_last,
            backend=backend,
            augment=True,  # Any lookup may be turned.
        )
        self._encoder = Encoder(options, snapshot.game)
        self._is_resident = check_bool("resident", resident)
        self._resident: Resident | None = None
        self._open(snapshot, snapshot.split(split))

    @property
    def game(self) -> str:
        """The game's name, such as "gomoku"."""
        return self._split.game.name

    @property
    def spec(self) -> GameSpec | None:
        """The stored `GameSpec`, or None for a built-in game."""
        return spec_of(self._split.game)

    @property
    def board_size(self) -> int | None:
        """How many cells the board has along each side, or None if it is not square."""
        return self._encoder.game.board_size

    @property
    def board_shape(self) -> tuple[int, int]:
        """The board's (H, W)."""
        return self._encoder.game.shape

    @property
    def commit(self) -> int:
        """The commit at which it was opened, or refreshed. Later ones are not seen."""
        return self._split.commit

    @property
    def shards(self) -> list[str]:
        """The path or URL of each of the split's tar files, for a WebDataset pipeline."""
        return [str(self._split.file(shard)) for shard in range(len(self._split.shards))]

    @property
    def indices(self) -> range:
        """The indices of its positions. They start at 0 unless the dataset was pruned."""
        return self._split.indices

    def __len__(self) -> int:
        """How many positions it has. Those that were pruned do not count."""
        return self._split.positions

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, self.indices)

    def __getitem__(self, indices: Any) -> Batch:
        return self.get(indices)

    def get(self, indices: Any, augment: bool = False, symmetry: Any = None) -> Batch:
        """Look positions up as `data[indices]` does, and turn them.

        Args:
            indices: As for `data[indices]`.
            augment: Turn each by a symmetry that torch's generator draws.
            symmetry: Turn them by these instead: one number, or one for each, as in
                `batch.symmetry`.

        Returns:
            A `Batch` of those positions, in that order.
        """
        index = self._checked(indices)
        if not len(self):
            raise IndexError(f"{self!r} has no positions, so not even the columns are known.")
        if check_bool("augment", augment):
            if symmetry is not None:
                raise UsageError("augment draws the symmetries, so give only it or symmetry.")
            symmetries = len(self._split.game.cell_maps)
            symmetry = torch.randint(symmetries, index.shape, device="cpu").numpy()
        elif symmetry is not None:
            symmetry = self._checked_symmetry(symmetry, len(index))
        if not len(index):
            return self.get(-1, symmetry=None if symmetry is None else 0)[:0]
        if not self._is_resident:
            return from_the_store(self._split, self._encoder, index, symmetry)[1]
        self._resident = self._resident or held(self._split, self._encoder, None)
        return self._resident.batch(index, symmetry)

    def turned_moves(self, to_play: Tensor, symmetry: Tensor) -> Tensor:
        """Say where each move is shown, for samples with these (B,) sides and symmetries.

        Returns:
            int64 (B, num_moves), on the device of `to_play`. `policy.gather(1, result)` turns a
            batch's policies back to the board's own frame, in which a `Writer` takes them.
        """
        maps = self._encoder.bound(torch.device("cpu")).orientations().moves
        is_white = (to_play.cpu().numpy() == WHITE).astype(np.int64)
        moves = maps[is_white, self._checked_symmetry(symmetry, len(is_white))]
        return torch.from_numpy(moves).to(to_play.device, torch.int64)

    def refresh(self) -> int:
        """Move on to the newest commit. A resident dataset reads only the positions that are new.

        Returns:
            That commit.
        """
        recover(self._split.root)
        snapshot, split = self._snapshot.reopened().at(None), self._split
        if snapshot.skipped == self._snapshot.skipped:
            split = split.grown(snapshot.appended[len(self._snapshot.appended) :])
        else:  # It was pruned.
            split = snapshot.split(split.name, may_be_empty=True)
        self._open(snapshot, split)
        return self.commit

    def _open(self, snapshot: Snapshot, split: Split) -> None:
        """If this raises, the dataset stays as it was."""
        self._encoder.check(split)
        is_held = self._is_resident and split.positions
        self._resident = held(split, self._encoder, self._resident) if is_held else None
        self._snapshot, self._split = snapshot, split
        self._tracer: Tracer | None = None

    def source(self, index: int) -> Origin:
        """Look up where the position with this index came from.

        Returns:
            An object with `file`, `line`, `ply`, `black`, `white`, `black_rank` and `white_rank`.
            Each is None if it is not known.
        """
        if len(checked := self._checked(index)) != 1:
            raise UsageError(f"source takes one index, not {len(checked)}.")
        self._tracer = self._tracer or Tracer(self._split)
        number = int(checked[0])
        if not (source := self._tracer.source(number, self._split.read_position(number))):
            raise UsageError(
                f"{self._split.root} has no sources for position {number}: an earlier release made "
                "it, or they were deleted. To have them, convert its files again to a new place."
            )
        return source

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tracer": None, "_resident": None}  # A copy reads for itself.

    def __repr__(self) -> str:
        facts = (f"  {name:<11}{printable(value)}" for name, value in self._facts().items())
        return "\n".join([f"Dataset {printable(self._split.root)}", *facts])

    def _repr_html_(self) -> str:
        rows = (
            f"<tr><th>{name}</th><td>{html.escape(printable(value))}</td></tr>"
            for name, value in ({"dataset": str(self._split.root)} | self._facts()).items()
        )
        return f"<table>{''.join(rows)}</table>"

    def _facts(self) -> dict[str, str]:
        split = self._split
        types = self._encoder.types(split.types, split.game)
        extras = [served_name(name) for name in types if column(name).role is Role.EXTRA]
        extras = ["on_board" if name == "board_number" else name for name in extras]
        return {
            "game": str(split.game),
            "split": f"{split.name}, at commit {split.commit:,}" if split.commit else split.name,
            "positions": f"{split.positions:,}, in {size_text(split.bytes)}",
            "inputs": str(self._encoder.input_shape(types)),
            "extras": ", ".join(extras) or "none",
        }

    def _checked(self, indices: Any) -> np.ndarray:
        """int64 (n,), with negative indices counted from the end."""
        first, stop = self.indices.start, self.indices.stop
        if isinstance(indices, slice):
            return self._sliced(indices)
        index = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices)
        if index.dtype == np.bool_ and index.shape == (len(self),):
            return np.flatnonzero(index) + first
        if index.ndim > 1 or (index.size and index.dtype.kind not in "iu"):
            raise UsageError(
                f"A dataset takes whole numbers, a slice or a full mask, not {indices!r:.60}."
            )
        index = index.reshape(-1)
        is_valid = ((first <= index) & (index < stop)) | ((-len(self) <= index) & (index < 0))
        if not is_valid.all():
            raise self._split.out_of_range(int(index[~is_valid][0]))
        return index.astype(np.int64) % max(stop, 1)

    def _checked_symmetry(self, symmetry: Any, count: int) -> np.ndarray:
        """int (count,). Kernels trust it."""
        given = np.asarray(symmetry.cpu() if isinstance(symmetry, Tensor) else symmetry)
        most = len(self._split.game.cell_maps) - 1
        is_whole = given.dtype.kind in "iu" or not given.size
        if (
            not is_whole
            or given.shape not in ((), (count,))
            or ((given < 0) | (given > most)).any()
        ):
            raise UsageError(
                f"symmetry must be a whole number from 0 to {most} for {self._split.game}, or one "
                f"for each of the {count:,} positions, not {symmetry!r:.60}."
            )
        return np.broadcast_to(given, count).astype(np.int64)

    def _sliced(self, wanted: slice) -> np.ndarray:
        """A slice goes by the indices. With no start or no stop, it ends where the positions do."""
        first, stop = self.indices.start, self.indices.stop
        bounds = [bound for bound in (wanted.start, wanted.stop) if bound is not None]
        if pruned := [bound for bound in bounds if 0 <= bound < first]:
            raise self._split.out_of_range(int(pruned[0]))
        start, end = (b if b is None or b < 0 else b - first for b in (wanted.start, wanted.stop))
        named = range(first, stop)[start : end : wanted.step]
        return np.arange(named.start, named.stop, named.step)
