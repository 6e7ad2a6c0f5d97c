"""Finding the games in chess PGN, with their tags, main lines, clocks and evaluations.

A month of Lichess has six billion moves, so this is compiled. It knows the syntax alone, and leaves
legality to the rules and the tags' meaning to `chess_pgn`.
"""

import math
from typing import NamedTuple

import numpy as np

from loader.compiled import helper, kernel
from loader.games.chess_moves import NOT_A_MOVE, parse_move
from loader.games.rules import MAX_MOVES

TAGS = (
    *("event", "result", "variant", "fen", "timecontrol"),
    *("black", "white", "blackelo", "whiteelo"),
)
# What a word may be if it is no move. The results come first, as `Scanned.results` has them.
UNFINISHED, WHITE_WINS, BLACK_WINS, DRAW, _NULL_MOVE, _REMARK, _NUMBER, _MOVE = range(8)
NEVER_CLOSED = -2  # the action for a bracket that hides the rest of its game

_WORDS = {
    "*": UNFINISHED,
    "1-0": WHITE_WINS,
    "0-1": BLACK_WINS,
    **dict.fromkeys(("1/2-1/2", "1/2", "½-½", "½"), DRAW),
    **dict.fromkeys(("--", "Z0", "0000", "@@@@", "null"), _NULL_MOVE),
    **dict.fromkeys(("N", "TN", "D", "ep", "mate", "resigns", "[#]"), _REMARK),
}
# What word processors and figurine fonts put in a game's moves, and what it stands for.
_PLAIN = {
    **dict.fromkeys("\u00a0\u2009\u200b\u202f\ufeff“”±∓⩲⩱∞□²³µ↑→⇄⇆", " "),
    **dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-"),
    **dict(zip("♔♕♖♗♘♙♚♛♜♝♞♟…×½", "KQRBNPKQRBNP.x½", strict=True)),
}
_LONGEST_WORD = 24  # bytes. The longest move has 7, and then its marks.
_MOST_GAMES = 4096  # in one call
_CLOCK, _EVAL, _MATE = range(3)


class Scanned(NamedTuple):
    """g games that have moves, with m moves in all. A *place* is an index into the text."""

    begins: np.ndarray  # int64 (g,): places
    tags: list[bytes]  # for one game after another, the values of `TAGS` as written, or b""
    results: np.ndarray  # int64 (g,): the one after the last move
    lengths: np.ndarray  # int64 (g,): moves, up to the first bad one and at most MAX_MOVES + 1
    actions: np.ndarray  # int64 (m,)
    places: np.ndarray  # int64 (m,)
    comments: np.ndarray  # float32 (m, 3): [%clk] in seconds, [%eval] in pawns, its #N; or NaN
    used: int  # The text from this place on is still to be scanned.
    null_moves: int  # games that one ends
    empty_games: int
    other_lines: int  # with text that is part of no game


def scan(data: bytes, is_last: bool) -> Scanned:
    """Scan whole lines of UTF-8. Unless they are the file's last, the last game may be left."""
    most_moves = len(data) // 2 + 1
    games = np.empty((3, _MOST_GAMES), np.int64)
    tags = np.empty((_MOST_GAMES, len(TAGS), 2), np.int64)
    moves = np.empty((2, most_moves), np.int64)
    comments = np.empty((most_moves, 3), np.float32)
    text = np.frombuffer(data + b"\n\0\0\0", np.uint8)  # So looking ahead needs no checks.
    word = np.zeros(_LONGEST_WORD, np.uint8)
    g, m, *rest = _scan(text, len(data), is_last, games, tags, moves, comments, word)
    begins, results, lengths = games[:, :g]
    places = tags[:g].ravel().tolist()
    values = [data[start:end] for start, end in zip(places[::2], places[1::2], strict=True)]
    return Scanned(
        begins, values, results, lengths, moves[0, :m], moves[1, :m], comments[:m], *rest
    )


def _packed(word: bytes) -> int:
    """Up to seven bytes as one number, which a kernel can look up."""
    return int.from_bytes(word, "big")


def _tag_code(name: str) -> int:
    """A name of up to 12 letters as one number, whatever their case."""
    return sum((ord(letter) & 31) << 5 * at for at, letter in enumerate(name))


def _is_one_of(characters: bytes) -> np.ndarray:
    return np.array([byte in characters for byte in range(256)])


def _spellings() -> np.ndarray:
    """int64 (n, 3): a character's packed bytes in UTF-8, their count, and the plain byte."""
    spelt = [(character.encode(), ord(plain)) for character, plain in _PLAIN.items()]
    return np.array([(_packed(data), len(data), plain) for data, plain in spelt])


_TAG_CODES = np.array(list(map(_tag_code, TAGS)))
_WORD_KINDS = np.array([(_packed(word.encode("latin-1")), kind) for word, kind in _WORDS.items()])
_SPELLINGS = _spellings()
_SPACES = b' \t\n\f\v,".\x1a'  # Spreadsheets add quotes and commas, and DOS its end of file.
_IS_SPACE = _is_one_of(_SPACES)
_ENDS_WORD = _is_one_of(_SPACES + b"{}()[;$")
_HIDES_LINE = _is_one_of(b";%")
_IS_MARK = _is_one_of(b"+-=/!?#~")
_IS_JUDGEMENT = _is_one_of(b"!?")
_IS_DIGIT = _is_one_of(b"0123456789")
_IS_LETTER = np.array([bytes([byte]).isalpha() for byte in range(256)])
_NEWLINE, _BLANK, _QUOTE, _BACKSLASH, _PERCENT, _DOLLAR = b'\n "\\%$'
_OPEN_TAG, _CLOSE_TAG, _OPEN_COMMENT, _CLOSE_COMMENT, _OPEN_LINE, _CLOSE_LINE = b"[]{}()"
_ZERO, _ONE, _POINT, _COMMA, _COLON, _PLUS, _MINUS, _HASH = b"01.,:+-#"
_CLK, _EVA, _EN_PASSANT = _packed(b"clk"), _packed(b"eva"), _packed(b"e.p")
_FORFEIT = _packed(b"0-0")  # the result if both players lose
_EVENT, _RESULT = TAGS.index("event"), TAGS.index("result")


@kernel
def _scan(
    text: np.ndarray,
    size: int,
    is_last: bool,
    games: np.ndarray,
    tags: np.ndarray,
    moves: np.ndarray,
    comments: np.ndarray,
    word: np.ndarray,
) -> tuple[int, int, int, int, int, int]:
    """Fill the arrays that `scan` makes. Return g, m, and the last four fields of `Scanned`."""
    g = m = at = used = null_moves = empty_games = other_lines = 0
    while at < size and g < len(tags):
        begin, passed_over = _find_game(text, at, size, word)
        if begin >= size:
            if begin == size or is_last:  # Otherwise a comment is still open.
                used, other_lines = size, other_lines + passed_over
            break
        at = _read_tags(text, begin, size, tags[g])
        at, end, result, has_null_move = _read_moves(text, at, size, moves, comments, m, word)
        if at >= size and not is_last:
            break
        used, other_lines = min(at, size), other_lines + passed_over
        null_moves += has_null_move
        if end > m and result == UNFINISHED:
            last_word = _three_bytes(text, moves[1, end - 1])
            stated_result = _three_bytes(text, tags[g, _RESULT, 0] + 1)  # after its quote
            if last_word == stated_result == _FORFEIT:  # It is no castling.
                end -= 1
        if end == m:
            empty_games += 1
            continue
        games[0, g], games[1, g], games[2, g] = begin, result, end - m
        g, m = g + 1, end
    return g, m, used, null_moves, empty_games, other_lines


@helper
def _find_game(text: np.ndarray, at: int, size: int, word: np.ndarray) -> tuple[int, int]:
    """The place of the next tag or "1.", and how many lines of other text come before it.

    With no game left the place is `size`, or beyond it if the text ends inside a comment.
    """
    lines, is_title = 0, False
    while at < size:
        byte, after = _character(text, at)
        if _tag_name(text, at) > 0:
            return at, lines
        if byte == _OPEN_COMMENT and not is_title:
            after, _ = _end_of_comment(text, at, size)
        elif _HIDES_LINE[byte]:
            after = _end_of_line(text, at)
        elif byte == _NEWLINE:
            is_title = False
        elif not (_IS_SPACE[byte] or is_title):
            after, length = _read_word(text, at, word)
            if length == 1 and word[0] == _ONE and text[after] == _POINT:
                return at, lines
            lines, is_title = lines + 1, True
        at = after
    return at, lines


@helper
def _read_tags(text: np.ndarray, at: int, size: int, values: np.ndarray) -> int:
    """Note in int64 (len(TAGS), 2) `values` where they are. Return the place after the last tag."""
    for tag in range(len(values)):
        values[tag, 0] = values[tag, 1] = 0
    has_blank_line = False
    while at < size:
        byte, after = _character(text, at)
        has_blank_line |= byte == _NEWLINE and text[after] == _NEWLINE
        if _HIDES_LINE[byte]:
            after = _end_of_line(text, at)
        elif byte == _OPEN_COMMENT:  # Some exports have one among their tags.
            after, is_closed = _end_of_comment(text, at, size)
            if not is_closed:
                break
        elif not _IS_SPACE[byte]:
            name = _tag_name(text, at)
            if name == 0:
                break
            tag, start = _which_tag(text, name)
            if tag >= 0 and values[tag, 0] and (tag == _EVENT or has_blank_line):
                break  # It is the next game's, and this one has no moves.
            end, after = _end_of_value(text, start)
            if tag >= 0:
                values[tag, 0], values[tag, 1] = start, end
        at = after
    return at


@helper
def _read_moves(
    text: np.ndarray,
    at: int,
    size: int,
    moves: np.ndarray,
    comments: np.ndarray,
    first: int,
    word: np.ndarray,
) -> tuple[int, int, int, bool]:
    """Write one game's main line into `moves` and `comments`, from row `first` on.

    Returns the place after the game, the row after its last move, its result, and whether a null
    move ended it.
    """
    row, result = first, UNFINISHED
    depth = 0  # of variations
    opened = -1  # the place of the outermost bracket that is open
    is_cut = has_null_move = False  # Once the line is cut, only its result is still looked for.
    while at < size:
        byte, after = _character(text, at)
        if _IS_SPACE[byte]:
            pass
        elif byte == _OPEN_COMMENT:
            after, is_closed = _end_of_comment(text, at, size)
            if not is_closed:
                opened, at = opened if depth else at, after
                break
            if row > first and not (depth or is_cut):
                _read_commands(text, at, after, comments, row - 1)
        elif _HIDES_LINE[byte]:
            after = _end_of_line(text, at)
        elif byte == _OPEN_LINE:
            opened, depth = opened if depth else at, depth + 1
        elif byte == _CLOSE_LINE and depth:
            opened, depth = opened if depth > 1 else -1, depth - 1
        elif byte == _OPEN_TAG and _begins_game(text, at):
            break
        elif not depth:
            after, length = _read_word(text, at, word)
            action = parse_move(word, length) if length < _LONGEST_WORD else NOT_A_MOVE
            kind = _MOVE if action != NOT_A_MOVE else _kind_of_word(word, length)
            if kind <= DRAW:
                result, at = kind, after
                break
            if kind == _NUMBER and length == 1 and word[0] == _ONE and row - first >= 2:
                break  # Here begins a game with no tags, after one with no result.
            if kind == _NULL_MOVE and not is_cut:
                is_cut = has_null_move = True
            if kind == _MOVE and not is_cut:
                row = _add_move(moves, comments, row, action, at)
                is_cut = action == NOT_A_MOVE or row - first > MAX_MOVES
        at = after
    if opened >= 0 and not is_cut:
        row = _add_move(moves, comments, row, np.int64(NEVER_CLOSED), opened)
    return at, row, result, has_null_move


@helper
def _add_move(moves: np.ndarray, comments: np.ndarray, row: int, action: int, place: int) -> int:
    moves[0, row], moves[1, row] = action, place
    comments[row, _CLOCK] = comments[row, _EVAL] = comments[row, _MATE] = math.nan
    return row + 1


@helper
def _character(text: np.ndarray, at: int) -> tuple[int, int]:
    """The byte that the character here stands for, and the place after it."""
    if text[at] >= 128:
        three = _three_bytes(text, at)
        for row in range(len(_SPELLINGS)):
            length = _SPELLINGS[row, 1]
            if three >> 8 * (3 - length) == _SPELLINGS[row, 0]:
                return _SPELLINGS[row, 2], at + length
    return int(np.int64(text[at])), at + 1


@helper
def _three_bytes(text: np.ndarray, at: int) -> int:
    """`_packed` of the three from here on."""
    return int(np.int64(text[at]) << 16 | np.int64(text[at + 1]) << 8 | np.int64(text[at + 2]))


@helper
def _read_word(text: np.ndarray, at: int, word: np.ndarray) -> tuple[int, int]:
    """Copy what fits of the word here into `word`. Return the place after it, and that length."""
    start, length = at, 0
    while True:
        byte, after = _character(text, at)
        if at > start and _ENDS_WORD[byte]:
            return at, length
        if _three_bytes(text, at) == _EN_PASSANT:
            after = at + 3
        elif length < _LONGEST_WORD:
            word[length] = byte
            length += 1
        at = after


@helper
def _kind_of_word(word: np.ndarray, length: int) -> int:
    """For a word that does not parse as a move. It is `_MOVE` if it is nothing else either."""
    while length and _IS_JUDGEMENT[word[length - 1]]:
        length -= 1
    packed, is_number, is_marks = 0, word[0] != _ZERO, True
    for at in range(length):
        packed = packed << 8 | word[at] if at < 7 else -1
        is_number &= _IS_DIGIT[word[at]]
        is_marks &= _IS_MARK[word[at]]
    if is_number and length:
        return _NUMBER
    for row in range(len(_WORD_KINDS)):
        if packed == _WORD_KINDS[row, 0]:
            return int(_WORD_KINDS[row, 1])
    return _REMARK if is_marks or word[0] == _DOLLAR else _MOVE


@helper
def _end_of_line(text: np.ndarray, at: int) -> int:
    while text[at] != _NEWLINE:
        at += 1
    return at


@helper
def _end_of_comment(text: np.ndarray, at: int, size: int) -> tuple[int, bool]:
    """The place after the comment that opens here, and whether it is closed.

    One that is not must not swallow the next game, so it ends before a line with one of `TAGS`, or
    else beyond `size`.
    """
    for place in range(at + 1, size):
        if text[place] == _CLOSE_COMMENT:
            return place + 1, True
        if text[place] == _NEWLINE and _begins_game(text, place + 1):
            tag, _ = _which_tag(text, _tag_name(text, place + 1))
            if tag >= 0:
                return place + 1, False
    return size + 1, False


@helper
def _tag_name(text: np.ndarray, at: int) -> int:
    """The place of the name of the tag that opens here, or 0 if none does."""
    if text[at] != _OPEN_TAG:
        return 0
    at += 1
    while text[at] == _BLANK:
        at += 1
    return at if _IS_LETTER[text[at]] else 0


@helper
def _which_tag(text: np.ndarray, at: int) -> tuple[int, int]:
    """For the name here, its index in `TAGS` or −1, and the place of its value."""
    code, start = 0, at
    while _IS_LETTER[text[at]] or _IS_DIGIT[text[at]]:
        code = code | (text[at] & 31) << 5 * (at - start) if at - start < 12 else -1
        at += 1
    byte, _ = _character(text, at)
    if not _IS_SPACE[byte]:  # as in White_Team
        code = -1
    while text[at] == _BLANK:
        at += 1
    for tag in range(len(_TAG_CODES)):
        if code == _TAG_CODES[tag]:
            return tag, at
    return -1, at


@helper
def _begins_game(text: np.ndarray, at: int) -> bool:
    """Whether a tag opens here whose value is in quotes, unlike a remark in square brackets."""
    name = _tag_name(text, at)
    if name == 0:
        return False
    _, value = _which_tag(text, name)
    return bool(text[value] == _QUOTE or text[value] >= 128)


@helper
def _end_of_value(text: np.ndarray, at: int) -> tuple[int, int]:
    """The end of a tag's value with its quotes, and the place after the tag.

    Programs often fail to escape the quotes inside a value, so only one before "]" ends it.
    A value may be wrapped. If a blank line or a "[" comes first, it ends with its own line.
    """
    end_of_line = 0  # until that is reached
    while True:
        if text[at] == _NEWLINE and not end_of_line:
            end_of_line = at
        if end_of_line and _ends_wrapped_value(text, at):
            return end_of_line, end_of_line
        is_quote = text[at] == _QUOTE and text[at - 1] != _BACKSLASH
        at += 1
        if is_quote:
            end = at
            while text[at] == _BLANK:
                at += 1
            if text[at] == _CLOSE_TAG:
                return end, at + 1


@helper
def _ends_wrapped_value(text: np.ndarray, at: int) -> bool:
    is_blank_line = text[at] == _NEWLINE and text[at + 1] == _NEWLINE
    return bool(is_blank_line or text[at] == _OPEN_TAG or text[at] == 0)  # Zeros end the text.


@helper
def _read_commands(text: np.ndarray, start: int, end: int, comments: np.ndarray, row: int) -> None:
    """Note the [%clk 1:02:03] and the [%eval -0.5] or [%eval #3] of a comment in this row."""
    for place in range(start, end - 6):
        if text[place] != _PERCENT or text[place - 1] != _OPEN_TAG:
            continue
        name = _three_bytes(text, place + 1)
        at = place + (4 if name == _CLK else 5)
        if name not in (_CLK, _EVA) or not _IS_SPACE[text[at]]:
            continue
        while _IS_SPACE[text[at]]:
            at += 1
        is_mate = text[at] == _HASH
        at += is_mate
        value, at, has_point = _read_number(text, at)
        if name == _CLK:
            parts = 1
            while text[at] == _COLON:
                part, at, _ = _read_number(text, at + 1)
                value, parts = 60 * value + part, parts + 1
            if parts == 3 and value >= 0:  # With two, it may be hours or minutes that lead.
                comments[row, _CLOCK] = value
        elif is_mate:
            comments[row, _MATE] = value
        elif has_point or text[at] != _COMMA:  # In "35,20", the unit is not the pawn.
            comments[row, _EVAL] = value


@helper
def _read_number(text: np.ndarray, at: int) -> tuple[float, int, bool]:
    """The decimal number here or NaN, the place after it, and whether it has a point."""
    divisor = -1.0 if text[at] == _MINUS else 1.0
    at += text[at] == _MINUS or text[at] == _PLUS
    value, digits, has_point = 0.0, 0, False
    while _IS_DIGIT[text[at]] or (text[at] == _POINT and not has_point):
        if text[at] == _POINT:
            has_point = True
        else:
            value, digits = 10 * value + (text[at] - _ZERO), digits + 1
            divisor *= 10 if has_point else 1
        at += 1
    return value / divisor if 0 < digits < 16 else math.nan, at, has_point
