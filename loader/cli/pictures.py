"""Pictures of a position and of a dataset. They need the `plot` extra."""

import importlib.util
import io
import string
from typing import Any

import numpy as np

from loader.cli.diagram import recent_moves
from loader.dataset.inspection import Survey
from loader.dataset.schema import HISTORY_LENGTH
from loader.errors import UsageError
from loader.games import BLACK, Game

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
    """Return a PNG of a position beside its 17 planes.

    Args:
        history: The known boards, int8 (T, N, N), newest first.
        label_cells: The cells of the label's move, which are ringed.
        percentages: The policy's share of each cell, as text.
    """
    figure = _figure(12.5, 4.6)
    left, right = figure.subfigures(1, 2, width_ratios=(1, 1.7))
    board = left.subplots()
    _draw_board(board, history, label_cells, game, title)
    for cell, text in percentages.items():
        box = {"boxstyle": "circle,pad=0.1", "color": _BLUE, "alpha": 0.25 + 0.75 * int(text) / 99}
        board.text(*divmod(cell, game.size), text, ha="center", va="center", size=7, bbox=box)
    grid = right.subplots(3, 6).ravel()
    for axes, (name, plane) in zip(grid, _named_planes(history, to_play), strict=False):
        axes.imshow(plane.T, origin=_origin(game), cmap="Blues", vmin=-0.08, vmax=1.2)
        axes.set_title(name, size=10)
        axes.set(xticks=[], yticks=[])
    grid[-1].set_visible(False)
    return _png(figure)


def _named_planes(history: np.ndarray, to_play: int) -> list[tuple[str, np.ndarray]]:
    """Return the 17 planes, each (N, N), with their titles."""
    planes = []
    for age in range(HISTORY_LENGTH):
        for letter, colour in (("X", to_play), ("Y", -to_play)):
            if age < len(history):
                planes.append((f"{letter}{age}", history[age] == colour))
            else:
                planes.append((f"{letter}{age} (none)", np.zeros_like(history[0])))
    planes.append(("C", np.full_like(history[0], to_play == BLACK)))
    return planes


def dataset_picture(survey: Survey, game: Game, title: str) -> bytes:
    """Return a PNG with a heat map of the labels, and histograms of stones and of known boards."""
    figure = _figure(13, 4.2)
    figure.suptitle(title, parse_math=False)
    heat, stones, known = figure.subplots(1, 3, width_ratios=(1.25, 1.3, 0.8))
    labels = survey.labels.reshape(game.size, game.size)
    figure.colorbar(heat.imshow(labels.T, origin=_origin(game), cmap="magma_r"))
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

    size, numbers = game.size, recent_moves(history)
    lines = np.arange(size) if game.played_on_crossings else np.arange(size + 1) - 0.5
    style = {"color": "#6b5426", "linewidth": 0.6, "zorder": 1}
    axes.hlines(lines, lines[0], lines[-1], **style)
    axes.vlines(lines, lines[0], lines[-1], **style)
    for cell in np.flatnonzero(history[0]).tolist():
        point = divmod(cell, size)
        face, ink = ("black", "white") if history[0][point] == BLACK else ("white", "black")
        axes.add_patch(
            Circle(point, 0.45, facecolor=face, edgecolor="black", linewidth=0.6, zorder=2)
        )
        if cell in numbers:
            axes.text(*point, numbers[cell], color=ink, ha="center", va="center_baseline", size=9)
    for cell in marked:
        axes.add_patch(
            Circle(divmod(cell, size), 0.3, fill=False, color=_MARK, linewidth=2.2, zorder=3)
        )
    limits = (-0.7, size - 0.3)
    axes.set(xlim=limits, ylim=limits, aspect="equal", facecolor=_WOOD)
    if game.row_1_on_top:
        axes.invert_yaxis()
    axes.set_title(title, size=10, parse_math=False)
    _label_axes(axes, game)


def _origin(game: Game) -> str:
    return "upper" if game.row_1_on_top else "lower"


def _label_axes(axes: Any, game: Game) -> None:
    axes.set_xticks(range(game.size), string.ascii_lowercase[: game.size])
    axes.set_yticks(range(game.size), range(1, game.size + 1))
    axes.tick_params(length=0, labelsize=9)


def _figure(width: float, height: float) -> Any:
    require_matplotlib()
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _png(figure: Any) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=100)
    return stream.getvalue()
