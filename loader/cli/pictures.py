"""Pictures of a position and of a dataset. They need the `plot` extra."""

import importlib.util
import io
from typing import Any

import numpy as np

from loader.cli.diagram import grid_of, recent_moves
from loader.dataset.inspection import Survey
from loader.errors import UsageError
from loader.games import BLACK, Game, rules_of
from loader.table.schema import HISTORY_LENGTH

_WOOD, _MARK, _BLUE = "#e8c98a", "#d62728", "#1f6fb2"


def require_matplotlib() -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("Pictures need matplotlib. Install it with `pip install matplotlib`.")


def position_picture(
    history: np.ndarray,
    to_play: int,
    label_cells: list[int],
    game: Game,
    title: str,
    percentages: dict[int, str],
) -> bytes:
    """Return a PNG of a position beside its planes. Several kinds share a plane, by shade.

    Args:
        history: The known boards, int8 (T, H, W), newest first.
        label_cells: The cells of the label's move, which are ringed.
        percentages: The policy's share of each cell, as text.
    """
    figure = _figure(12.5, 4.6)
    left, right = figure.subfigures(1, 2, width_ratios=(1, 1.7))
    board = left.subplots()
    _draw_board(board, history, label_cells, game, title)
    for cell, text in percentages.items():
        box = {"boxstyle": "circle,pad=0.1", "color": _BLUE, "alpha": 0.25 + 0.75 * int(text) / 99}
        board.text(*_point(game, cell), text, ha="center", va="center", size=7, bbox=box)
    grid = right.subplots(3, 6).ravel()
    for axes, (name, plane) in zip(grid, _named_planes(history, to_play), strict=False):
        shades = _as_drawn(game, plane) / (1 if name == "C" else game.piece_kinds)
        axes.imshow(shades, cmap="Blues", vmin=-0.08, vmax=1.2)
        axes.set_title(name, size=10)
        axes.set(xticks=[], yticks=[])
    grid[-1].set_visible(False)
    return _png(figure)


def _named_planes(history: np.ndarray, to_play: int) -> list[tuple[str, np.ndarray]]:
    """Return the 17 planes, each (H, W) with the kinds of its pieces, and with their titles."""
    planes = []
    for age in range(HISTORY_LENGTH):
        for letter, colour in (("X", to_play), ("Y", -to_play)):
            if age < len(history):
                planes.append((f"{letter}{age}", (history[age] * colour).clip(0)))
            else:
                planes.append((f"{letter}{age} (none)", np.zeros_like(history[0])))
    planes.append(("C", np.full_like(history[0], to_play == BLACK)))
    return planes


def dataset_picture(survey: Survey, game: Game, title: str) -> bytes:
    """Return a PNG with a heat map of the labels, and histograms of stones and of known boards."""
    figure = _figure(13, 4.2)
    figure.suptitle(title, parse_math=False)
    heat, stones, known = figure.subplots(1, 3, width_ratios=(1.25, 1.3, 0.8))
    figure.colorbar(heat.imshow(_as_drawn(game, survey.labels), cmap="magma_r"))
    _label_axes(heat, game)
    heat.set_title("Positions by their label")
    for axes, counts, name in (
        (stones, survey.stones, "Stones"),
        (known, survey.known, "Known boards"),
    ):
        values = np.flatnonzero(counts)
        axes.bar(values, counts[values], width=1 if len(values) > 60 else 0.8, color=_BLUE)
        axes.set(title=f"{name} a position", ylabel="positions")
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    known.set(xlim=(0.4, HISTORY_LENGTH + 0.6), xticks=range(1, HISTORY_LENGTH + 1))
    return _png(figure)


def _draw_board(axes: Any, history: np.ndarray, marked: list[int], game: Game, title: str) -> None:
    from matplotlib.patches import Circle

    numbers, (rows, columns) = recent_moves(history), grid_of(game).cells.shape
    across, down = (
        np.arange(length) if game.played_on_crossings else np.arange(length + 1) - 0.5
        for length in (columns, rows)
    )
    style = {"color": "#6b5426", "linewidth": 0.6, "zorder": 1}
    axes.hlines(down, across[0], across[-1], **style)
    axes.vlines(across, down[0], down[-1], **style)
    for cell in np.flatnonzero(history[0]).tolist():
        point, piece = _point(game, cell), int(history[0].flat[cell])
        face, ink = ("black", "white") if piece > 0 else ("white", "black")
        axes.add_patch(
            Circle(point, 0.45, facecolor=face, edgecolor="black", linewidth=0.6, zorder=2)
        )
        text = rules_of(game).piece_letter(piece) if game.piece_kinds > 1 else numbers.get(cell)
        if text:
            axes.text(*point, text, color=ink, ha="center", va="center_baseline", size=9)
    for cell in marked:
        axes.add_patch(
            Circle(_point(game, cell), 0.3, fill=False, color=_MARK, linewidth=2.2, zorder=3)
        )
    axes.set(xlim=(-0.7, columns - 0.3), ylim=(rows - 0.3, -0.7), aspect="equal", facecolor=_WOOD)
    axes.set_title(title, size=10, parse_math=False)
    _label_axes(axes, game)


def _point(game: Game, cell: int) -> tuple[int, int]:
    """Where a cell is drawn: how far from the left, and how far from the top."""
    ((row, column),) = np.argwhere(grid_of(game).cells == cell).tolist()
    return column, row


def _as_drawn(game: Game, by_cell: np.ndarray) -> np.ndarray:
    return np.take(by_cell, grid_of(game).cells)


def _label_axes(axes: Any, game: Game) -> None:
    grid = grid_of(game)
    axes.set_xticks(range(len(grid.columns)), grid.columns)
    axes.set_yticks(range(len(grid.rows)), grid.rows)
    axes.tick_params(length=0, labelsize=9)


def _figure(width: float, height: float) -> Any:
    require_matplotlib()
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _png(figure: Any) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=100)
    return stream.getvalue()
