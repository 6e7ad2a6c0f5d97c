"""Ask a trained Gomoku model for moves: python -m jobs.predict DIR BOARD.

BOARD is a row's board text, a list of moves such as h8_h7, or a file with one of those a line.
For a file, one move is written for each line that is not blank, in order.
"""

import argparse
import itertools
import os
import re
import sys
from pathlib import Path

import numpy as np
import torch

import loader
from jobs.training.policy import Policy, load_checkpoint
from loader.cli import report_errors
from loader.cli.diagram import diagram
from loader.games import BLACK, WHITE, Gomoku, rules_of
from loader.readers import text
from loader.readers.divided.rows import plain_board

_AT_ONCE = 256


def position(board: str, size: int) -> tuple[np.ndarray, int]:
    """The int8 (T, N, N) history, and the side to move."""
    spelt = plain_board(board)
    if "," in spelt:
        history = np.array(loader.history_from_board(spelt), np.int8)
    else:
        history = np.array(loader.history_from_moves(spelt, size), np.int8)
    if history.shape[1] != size:
        raise loader.UsageError(f"The model plays on {size}×{size}, so give a list of moves.")
    if history[0].sum() not in (0, 1) or history[0].all():
        raise loader.UsageError("With these numbers of stones, neither side is to play.")
    return history, BLACK if history[0].sum() == 0 else WHITE


@torch.no_grad()
def chances(model: Policy, positions: list[tuple[np.ndarray, int]]) -> torch.Tensor:
    return model(torch.stack([loader.encode(*each) for each in positions])).softmax(1)


def answer_board(model: Policy, board: str, size: int) -> None:
    history, to_play = position(board, size)
    best = chances(model, [(history, to_play)])[0].topk(min(5, int((history[0] == 0).sum())))
    game = Gomoku.describe(size)
    print(diagram(history, game, {int(best.indices[0]): "*"}))
    print(f"\n{rules_of(game).side_name(to_play)} to play")
    for chance, move in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        print(f"  {loader.cell_name(move, size):<4}{chance:6.1%}")


def answer_file(model: Policy, file: str, size: int) -> None:
    def parsed(number: int, line: str) -> tuple[np.ndarray, int]:
        try:
            return position(line, size)
        except loader.UsageError as error:
            raise loader.DataError(f"{file}, line {number}: {error}") from None

    with open(file, "rb") as stream:
        lines = text.lines(stream, file)
        first = list(itertools.islice(lines, 2))
        if len(first) == 2 and not re.search(r"\d", first[0][1]):  # No board lacks a digit.
            number, _ = first.pop(0)
            print(f"Line {number} is taken for a header.", file=sys.stderr)
        lines = itertools.chain(first, lines)
        while positions := list(itertools.starmap(parsed, itertools.islice(lines, _AT_ONCE))):
            for move in chances(model, positions).argmax(1).tolist():
                print(loader.cell_name(move, size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("board", metavar="BOARD")
    options = parser.parse_args()
    checkpoint = load_checkpoint(options.folder)
    if checkpoint["game"] != Gomoku.name:
        raise loader.UsageError(
            f"The model plays {checkpoint['game']}, and this reads Gomoku only."
        )
    if "moves" in checkpoint["network"]:
        raise loader.UsageError("The model was trained on inputs that this cannot make.")
    model = Policy(**checkpoint["network"])
    model.load_state_dict(checkpoint["model"])
    is_file = os.path.exists(options.board) and not os.path.isdir(options.board)
    if not is_file and re.search(r"[/.]", options.board):
        raise loader.UsageError(f"{options.board} is neither a file nor a board.")
    answer = answer_file if is_file else answer_board
    answer(model, options.board, checkpoint["board_size"])


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
