"""Chess. A board holds 1 to 6 for Black's pawn, knight, bishop, rook, queen and king, and −1 to −6
for White's. `chess_board` has the rules, and `chess_moves` the moves' numbers and names.

What a board does not show is in four columns:

    castling        bits 0 and 1: the mover may castle on the queen's and on the king's side;
                    bits 2 and 3: the opponent may
    en_passant      the file, from 1 to 8, of a pawn that has just passed an enemy pawn, or 0
    halfmove_clock  moves since a capture or a pawn's move
    repetitions     bit t: the position of t moves ago had occurred before

Only mate and stalemate end a game, since real records go on after a draw could have been claimed.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from loader.compiled import copy_items, helper, kernel
from loader.games.cells import cell_name
from loader.games.chess_board import (
    CELLS,
    KING,
    KNIGHT,
    PAWN,
    SIZE,
    is_in_check,
    play,
    position_of,
    position_on,
    stored_castling,
    stored_en_passant,
)
from loader.games.chess_fen import USUAL_FEN, Start, parse_fen, write_fen
from loader.games.chess_moves import (
    AMBIGUOUS,
    LEGAL_WORDS,
    LETTERS,
    MIRROR,
    MOVES,
    NOT_A_MOVE,
    NUM_MOVES,
    find_move,
    mark_legal,
    move_number,
    parse_move,
)
from loader.games.game import BLACK, WHITE, Game
from loader.games.rules import Columns, Illegal, Replay, Replays, Rules

STATE = {
    "castling": np.uint8,
    "en_passant": np.uint8,
    "halfmove_clock": np.uint16,
    "repetitions": np.uint8,
}
# What PGN may say of a position. Each has a has_ flag.
STATED = {
    "elo": np.uint16,
    "opponent_elo": np.uint16,
    "base_time": np.float32,
    "increment": np.float32,
    "clock": np.float32,
    "eval": np.float32,
    "mate": np.int16,
}
_TO_PLAY, _CASTLING, _EN_PASSANT, _CLOCK, _REPETITIONS, _MOVE = range(6)  # the rows of `turns`


class Chess(Rules):
    name = "chess"
    sizes = range(SIZE, SIZE + 1)
    usual_size = SIZE
    names_depend_on_board = True

    @staticmethod
    @functools.cache
    def describe(size: int) -> Game:
        return Game(
            name=Chess.name,
            shape=(size, size),
            num_moves=NUM_MOVES,
            # Pawns and castling leave it no symmetry.
            cell_maps=np.arange(CELLS, dtype=np.int16)[None],
            move_maps=np.arange(NUM_MOVES, dtype=np.int16)[None],
            piece_kinds=KING,
            layout="changes",
            first_player=WHITE,
            player_extras=("elo", "opponent_elo", "base_time", "increment", "clock"),
            movers_extras=("eval", "mate"),
            has_lone_positions=True,
            forgets_left_out_games=True,  # People choose from a hundred million games at a time.
        )

    def replay(self, actions: np.ndarray) -> Replay:
        """An action is a move's number, or what `parse_move` makes of its name."""
        return self.replay_from(USUAL_FEN, actions)

    def is_start(self, text: str) -> bool:
        return text.count("/") > 1  # It is a FEN, if anything.

    def replay_from(self, start: str, actions: np.ndarray) -> Replay:
        first = parse_fen(start)
        turns, (played,), (illegal,) = replay_games([first], actions, np.array([len(actions)]))
        return Replay(
            boards=turns.boards[:played],
            to_play=turns.to_play[:played],
            moves=turns.moves[:played],
            played=int(played),
            illegal=int(illegal),
            last_board=turns.boards[played],
            score=float(turns.scores[0]),
            columns={name: values[: played + 1] for name, values in turns.columns.items()},
            first_player=first.state[_TO_PLAY],
            first_ply=first.ply,
        )

    def legal(self, stones: np.ndarray, to_play: np.ndarray, columns: Columns) -> np.ndarray:
        pieces = np.ascontiguousarray(stones[:, 0]).view(np.int64).reshape(len(stones), 2 * KING)
        state = np.empty((3, len(stones)), np.int8)
        state[_TO_PLAY] = to_play
        state[_CASTLING], state[_EN_PASSANT] = columns["castling"], columns["en_passant"]
        words = np.zeros((len(stones), LEGAL_WORDS), np.int64)
        _mark_all_legal(pieces, state, words)
        return words.view(np.uint64)

    def move_cells(self, move: int, to_play: int) -> list[int]:
        mirror = 0 if to_play == WHITE else MIRROR
        return [cell ^ mirror for cell in MOVES[move, :2].tolist()]

    def move_name(self, move: int, to_play: int = BLACK, board: np.ndarray | None = None) -> str:
        """In UCI. Only the board shows that a move castles, or promotes to a knight."""
        start, end = self.move_cells(move, to_play)
        promotion = int(MOVES[move, 2])
        kind = 0 if board is None else board[start] * to_play
        if kind == PAWN and end % SIZE in (0, SIZE - 1):
            promotion = promotion or KNIGHT
        if kind == KING and abs(end - start) > 2 * SIZE:
            end = start + (2 * SIZE if end > start else -2 * SIZE)
        return cell_name(start, SIZE) + cell_name(end, SIZE) + LETTERS[promotion].strip().lower()

    def name_in(self, move: object) -> str | None:
        """It may be a `Move` of python-chess."""
        return str(move) if hasattr(move, "from_square") else super().name_in(move)

    def position_names(
        self, boards: np.ndarray, to_play: np.ndarray, columns: Columns, plies: np.ndarray
    ) -> dict[str, list[str]]:
        stated = (columns[name].tolist() for name in ("castling", "en_passant", "halfmove_clock"))
        states = zip(to_play.tolist(), *stated, strict=True)
        return {"fen": list(map(write_fen, map(Start, boards, states, plies.tolist())))}

    def named_move(self, text: str) -> int:
        """The action for a name in SAN or UCI."""
        return _parse_name(text)

    def moves_at(self, replay: Replay, turns: np.ndarray, named: np.ndarray) -> np.ndarray:
        assert replay.columns
        state = np.stack([replay.columns["castling"], replay.columns["en_passant"]])
        moves = named.copy()
        _find_moves(replay.boards, replay.to_play, state, turns, moves)
        return moves

    def piece_letter(self, piece: int) -> str:
        """As in a FEN, White's are capitals."""
        letter = LETTERS[abs(piece)]
        return letter if piece * WHITE > 0 else letter.lower()


@functools.lru_cache(maxsize=8192)
def _parse_name(text: str) -> int:
    word = bytearray(text.strip().removesuffix("e.p.").rstrip().encode(errors="replace"))
    return int(parse_move(np.frombuffer(word, np.uint8), len(word))) if word else NOT_A_MOVE


def replay_games(
    starts: Sequence[Start], actions: np.ndarray, lengths: np.ndarray
) -> tuple[Replays, np.ndarray, np.ndarray]:
    """Play g games at once. Their int64 actions lie end to end, and `lengths` is int64 (g,).

    A game gets one more turn than it has actions. The turn after its last legal action has the last
    position, and from there on none is a sample.

    Returns:
        The turns, and each game's `played` and `illegal` as int64 (g,).
    """
    first_boards = np.array([start.board for start in starts])
    return _replay(first_boards, np.array([start.state for start in starts]), actions, lengths)


def final_scores(boards: np.ndarray, states: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """float64 (n,): for Black, if a position's move ends the game, or else NaN.

    `boards` and `states` are as in `Starts`. Where int64 (n,) `moves` is negative, none is played.
    """
    replays, _, _ = _replay(boards, states, moves[moves >= 0], (moves >= 0).astype(np.int64))
    return replays.scores


def _replay(
    first_boards: np.ndarray, states: np.ndarray, actions: np.ndarray, lengths: np.ndarray
) -> tuple[Replays, np.ndarray, np.ndarray]:
    firsts = np.cumsum(lengths + 1) - (lengths + 1)
    boards = np.zeros((len(actions) + len(lengths), CELLS), np.int8)
    turns = np.zeros((_MOVE + 1, len(boards)), np.int16)
    boards[firsts] = first_boards
    turns[:_REPETITIONS, firsts] = states.T
    endings, scores = np.zeros((2, len(lengths)), np.int64), np.zeros(len(lengths))
    _play_games(actions, lengths, boards, turns, endings, scores)
    state = zip(STATE.items(), turns[_CASTLING:_MOVE], strict=True)
    columns = {name: values.astype(dtype) for (name, dtype), values in state}
    to_play = turns[_TO_PLAY].astype(np.int8)
    played, illegal = endings
    return Replays(boards, to_play, turns[_MOVE], columns, lengths + 1, scores), played, illegal


@kernel
def _play_games(
    actions: np.ndarray,
    lengths: np.ndarray,
    boards: np.ndarray,
    turns: np.ndarray,
    endings: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Fill `boards` and `turns` on from each game's first position, which they already have.

    The rows of int64 (2, g) `endings` get `played` and `illegal`.
    """
    legal = np.zeros((len(lengths), LEGAL_WORDS), np.int64)
    board = np.empty(CELLS, np.int8)
    first = 0
    for game in range(len(lengths)):
        copy_items(board, 0, boards, CELLS * first, CELLS)
        side, rights = np.int64(turns[_TO_PLAY, first]), np.int64(turns[_CASTLING, first])
        position = position_on(board, side, rights, np.int64(turns[_EN_PASSANT, first]))
        turn, illegal = first, Illegal.NO
        while turn < first + lengths[game]:
            action = actions[turn - game]
            if action < 0:
                illegal = Illegal.OFF_BOARD
                break
            start, end, promotion = find_move(position, board, action)
            if start < 0:
                illegal = Illegal.AMBIGUOUS if start == AMBIGUOUS else Illegal.NO_SUCH_MOVE
                break
            turns[_MOVE, turn] = move_number(start, end, promotion, position.to_play)
            resets_clock = 1 << start & position.pawns or 1 << end & position.other
            position = play(position, board, start, end, promotion)
            turn += 1
            copy_items(boards, CELLS * turn, board, 0, CELLS)
            turns[_TO_PLAY, turn] = position.to_play
            turns[_CASTLING, turn] = stored_castling(position)
            turns[_EN_PASSANT, turn] = stored_en_passant(position)
            turns[_CLOCK, turn] = 0 if resets_clock else turns[_CLOCK, turn - 1] + 1
            is_repeat = _occurred_before(boards, turns, first, turn)
            turns[_REPETITIONS, turn] = (turns[_REPETITIONS, turn - 1] << 1 | is_repeat) & 0xFF

        score = math.nan
        mark_legal(position, legal, game)
        if not legal[game].any():
            score = -position.to_play if is_in_check(position) else 0
            illegal = Illegal.NO if illegal == Illegal.NO else Illegal.GAME_OVER
        endings[0, game], endings[1, game], scores[game] = turn - first, illegal.value, score
        turns[_TO_PLAY, turn] = 0
        first += lengths[game] + 1


@helper
def _occurred_before(boards: np.ndarray, turns: np.ndarray, first: int, turn: int) -> bool:
    """As in Lc0, a chance of en passant makes a position differ even if the pawn is pinned."""
    oldest = max(first, turn - turns[_CLOCK, turn])
    for earlier in range(turn - 4, oldest - 1, -2):
        differences = turns[_CASTLING, earlier] ^ turns[_CASTLING, turn]
        differences |= turns[_EN_PASSANT, earlier] ^ turns[_EN_PASSANT, turn]
        for cell in range(CELLS):
            differences |= boards[earlier, cell] ^ boards[turn, cell]
        if not differences:
            return True
    return False


@kernel
def _mark_all_legal(pieces: np.ndarray, state: np.ndarray, words: np.ndarray) -> None:
    for row in range(len(pieces)):
        side, rights = np.int64(state[_TO_PLAY, row]), np.int64(state[_CASTLING, row])
        position = position_of(pieces, row, side, rights, np.int64(state[_EN_PASSANT, row]))
        mark_legal(position, words, row)


@kernel
def _find_moves(
    boards: np.ndarray, to_play: np.ndarray, state: np.ndarray, turns: np.ndarray, moves: np.ndarray
) -> None:
    """Replace each parsed name in `moves` by its number. `state` is castling and en passant."""
    for i in range(len(moves)):
        if moves[i] >= NUM_MOVES:
            board, side = boards[turns[i]], np.int64(to_play[turns[i]])
            rights, file = np.int64(state[0, turns[i]]), np.int64(state[1, turns[i]])
            start, end, promotion = find_move(
                position_on(board, side, rights, file), board, moves[i]
            )
            moves[i] = move_number(start, end, promotion, side) if start >= 0 else NOT_A_MOVE
