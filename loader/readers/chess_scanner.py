"""Finding the games in chess PGN, with their tags, main lines, clocks and evaluations.

A month of Lichess has six billion moves, so this is compiled. It knows the syntax alone, and leaves
legality to the rules and the tags' meaning to `chess_pgn`.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from loader.compiled import helper, kernel
from loader.games.chess_moves import NOT_A_MOVE, parse_move
from loader.games.rules import MAX_MOVES
from loader.readers.pgn_tags import BEFORE_RESULT

TAGS = (
    *("event", "result", "variant", "fen", "setup", "timecontrol"),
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
    **dict.fromkeys(("N", "TN", "D", "ep", "ch", "mate", "resigns", "[#]"), _REMARK),
}
# What word processors and figurine fonts put in a game's moves, and what it stands for.
_PLAIN = {
    **dict.fromkeys("\u00a0\u2009\u200b\u202f\ufe0e\ufe0f\ufeff“”±∓⩲⩱∞□²³µ↑→⇄⇆", " "),
    **dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-"),
    **dict.fromkeys("‼⁇⁈⁉", "!"),
    **dict(zip("♔♕♖♗♘♙♚♛♜♝♞♟…×½†‡", "KQRBNPKQRBNP.x½+#", strict=True)),
}
_LONGEST_WORD = 24  # bytes. The longest move has 7, and then its marks.
_MOST_GAMES = 4096  # in one call
_WIDEST_GAP = 3  # Counting no more blank lines limits how often a tag is scanned again.
_CLOCK, _EVAL, _MATE = range(3)
_CODE_FACTOR, _CODE_MASK, _LOWER_CASE = 131, (1 << 55) - 1, 32


class Scanned(NamedTuple):
    """g games that have moves, with m moves in all. A *place* is an index into the text."""

    begins: np.ndarray  # int64 (g,): places
    tags: dict[str, list[bytes]]  # by name, each game's value as it is written, or b""
    results: np.ndarray  # int64 (g,): the one after the last move
    lengths: np.ndarray  # int64 (g,): moves, up to the first bad one and at most MAX_MOVES + 1
    actions: np.ndarray  # int64 (m,)
    places: np.ndarray  # int64 (m,)
    comments: np.ndarray  # float32 (m, 3): [%clk] in seconds, [%eval] in pawns, its #N; or NaN
    prefaces: np.ndarray  # float32 (g, 3): the same, from the comments before the first move
    used: int  # The text from this place on is still to be scanned.
    null_moves: int  # games that one ends
    empty_games: int
    other_lines: int  # with text that is part of no game


def scan(data: bytes, is_last: bool, more_tags: Iterable[str] = ()) -> Scanned:
    """Scan whole lines of UTF-8. Unless they are the file's last, the last game may be left."""
    code_of = {name: _tag_code(name) for name in (*TAGS, *more_tags)}
    codes = list(dict.fromkeys(code_of.values()))
    most_moves = len(data) // 2 + 1
    games = np.empty((3, _MOST_GAMES), np.int64)
    tags = np.empty((_MOST_GAMES, len(codes), 2), np.int64)
    moves = np.empty((2, most_moves), np.int64)
    comments = np.empty((most_moves + _MOST_GAMES, 3), np.float32)  # and then the prefaces
    text = np.frombuffer(data + b"\n\0\0\0", np.uint8)  # So looking ahead needs no checks.
    word = np.zeros(_LONGEST_WORD, np.uint8)
    g, m, *rest = _scan(
        text, len(data), is_last, np.array(codes), games, tags, moves, comments, word
    )
    begins, results, lengths = games[:, :g]
    values = [
        [data[start:end] for start, end in zip(starts, ends, strict=True)]
        for starts, ends in tags[:g].transpose(1, 2, 0).tolist()
    ]
    by_name = {name: values[codes.index(code)] for name, code in code_of.items()}
    actions, places = moves[:, :m]
    prefaces = comments[most_moves : most_moves + g]
    return Scanned(
        begins, by_name, results, lengths, actions, places, comments[:m], prefaces, *rest
    )


def _packed(word: bytes) -> int:
    """Up to seven bytes as one number, which a kernel can look up."""
    return int.from_bytes(word, "big")


@functools.lru_cache(maxsize=256)
def _tag_code(name: str) -> int:
    """A hash of the name, whatever its case. `_read_name` computes the same."""
    code = 0
    for byte in name.encode():
        code = (code * _CODE_FACTOR + (byte | _LOWER_CASE)) & _CODE_MASK
    return code


def _is_one_of(characters: bytes) -> np.ndarray:
    return np.array([byte in characters for byte in range(256)])


def _spellings() -> np.ndarray:
    """int64 (n, 3): a character's packed bytes in UTF-8, their count, and the plain byte."""
    spelt = [(character.encode(), ord(plain)) for character, plain in _PLAIN.items()]
    return np.array([(_packed(data), len(data), plain) for data, plain in spelt])


_TAG_CODES = np.array(list(map(_tag_code, TAGS)))
_CODES_BEFORE_RESULT = np.array(list(map(_tag_code, BEFORE_RESULT)))
_WORD_KINDS = np.array([(_packed(word.encode("latin-1")), kind) for word, kind in _WORDS.items()])
_SPELLINGS = _spellings()
_SPACES = b' \t\n\f\v,".\x1a'  # Spreadsheets add quotes and commas, and DOS its end of file.
_IS_SPACE = _is_one_of(_SPACES)
_ENDS_WORD = _is_one_of(_SPACES + b"{}()[;$`")
_HIDES_LINE = _is_one_of(b";%")
_IS_MARK = _is_one_of(b"+-=/!?#~")
_IS_JUDGEMENT = _is_one_of(b"!?")
_IS_DIGIT = _is_one_of(b"0123456789")
_IS_LETTER = np.array([bytes([byte]).isalpha() for byte in range(256)])
_IS_IN_NAME = _IS_LETTER | _IS_DIGIT | _is_one_of(b"_")
_IS_PIECE = _is_one_of(b"KQRBNP")
_FOLLOWS_PIECE = _is_one_of(b"abcdefghx")
_PRECEDES_PROMOTION = _is_one_of(b"18=")
_NEWLINE, _BLANK, _QUOTE, _BACKSLASH, _PERCENT, _DOLLAR = b'\n "\\%$'
_OPEN_TAG, _CLOSE_TAG, _OPEN_COMMENT, _CLOSE_COMMENT, _OPEN_LINE, _CLOSE_LINE = b"[]{}()"
_ZERO, _ONE, _FIVE, _HALF, _POINT, _COMMA, _COLON, _PLUS, _MINUS, _HASH = b"015\xbd.,:+-#"
_CLK, _EVA, _EN_PASSANT = _packed(b"clk"), _packed(b"eva"), _packed(b"e.p")
_ONE_HALF = _packed(b"1/2")
_FENCES = _packed(b"```"), _packed(b"~~~")  # around a block of Markdown
_FORFEIT = _packed(b"0-0")  # the result if both players lose
_EVENT, _RESULT = TAGS.index("event"), TAGS.index("result")


@kernel
def _scan(
    text: np.ndarray,
    size: int,
    is_last: bool,
    codes: np.ndarray,
    games: np.ndarray,
    tags: np.ndarray,
    moves: np.ndarray,
    comments: np.ndarray,
    word: np.ndarray,
) -> tuple[int, int, int, int, int, int]:
    """Fill the arrays that `scan` makes. Return g, m, and the last four fields of `Scanned`."""
    g = m = at = used = null_moves = empty_games = other_lines = 0
    while at < size and g < len(tags):
        begin, passed_over, is_game = _find_game(text, at, size)
        used, other_lines = size if is_last and not is_game else begin, other_lines + passed_over
        if not is_game:
            break
        at, is_alone = _read_tags(text, begin, size, codes, tags[g])
        end, result, has_null_move = m, UNFINISHED, False
        if not is_alone:
            preface = moves.shape[1] + g
            at, end, result, has_null_move = _read_moves(
                text, at, size, moves, comments, m, preface, word
            )
        if at >= size and not is_last:
            break
        used = min(at, size)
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
def _find_game(text: np.ndarray, at: int, size: int) -> tuple[int, int, bool]:
    """The place of the next tag or "1.", the lines of other text before it, and whether it exists.

    If not, the place is `size`, or that of a comment inside which the text ends.
    """
    lines, is_title = 0, False
    while at < size:
        byte, after = _character(text, at)
        if _tag_name(text, at) > 0:
            return at, lines, True
        if byte == _OPEN_COMMENT and not is_title:
            after, _ = _end_of_comment(text, at, size)
            if after > size:
                return at, lines, False
        elif _HIDES_LINE[byte]:
            after = _end_of_line(text, at)
        elif byte == _NEWLINE:
            is_title = False
        elif not (_IS_SPACE[byte] or is_title):
            if byte == _ONE and text[after] == _POINT and not _is_prose(text, after):
                return at, lines, True
            lines, is_title = lines + 1, True
        at = after
    return size, lines, False


@helper
def _is_prose(text: np.ndarray, at: int) -> bool:
    """Whether the rest of this line has words, but neither a cell's name nor a comment."""
    has_words = False
    while text[at] != _NEWLINE:
        is_cell = _IS_LETTER[text[at]] and _IS_DIGIT[text[at + 1]] and not _IS_DIGIT[text[at + 2]]
        if is_cell or text[at] == _OPEN_COMMENT or _HIDES_LINE[text[at]]:
            return False
        has_words |= not _IS_SPACE[text[at]]
        at += 1
    return has_words


@helper
def _read_tags(
    text: np.ndarray, at: int, size: int, codes: np.ndarray, values: np.ndarray
) -> tuple[int, bool]:
    """Note in int64 (t, 2) `values` where those of the tags with int64 (t,) `codes` are.

    Returns the place after the last tag, and False; or that of the next game's first tag, and True.
    """
    for tag in range(len(values)):
        values[tag, 0] = values[tag, 1] = 0
    end = after_widest = at
    gap = last_gap = widest = 0  # blank lines before a tag. Some files have one before each.
    is_blank = False  # this line, so far
    while at < size:
        byte, after = _character(text, at)
        if byte == _NEWLINE:
            gap = min(gap + is_blank, _WIDEST_GAP)
        elif _HIDES_LINE[byte]:
            after = _end_of_line(text, at)
        elif byte == _OPEN_COMMENT:  # Some exports have one among their tags.
            after, is_closed = _end_of_comment(text, at, size)
            if not is_closed:
                break
        elif byte == _CLOSE_TAG:  # one too many
            end = after
        elif not _IS_SPACE[byte]:
            name = _tag_name(text, at)
            if name == 0:
                break
            code, start = _read_name(text, name)
            tag = _index(codes, code)
            if gap >= widest:
                widest, after_widest = gap, at
            is_repeated = 0 <= tag < len(_TAG_CODES) and values[tag, 0] > 0
            if tag == _EVENT and (is_repeated or gap > last_gap):
                return at, True
            if gap > last_gap and values[_RESULT, 0] and _index(_CODES_BEFORE_RESULT, code) >= 0:
                return at, True
            if is_repeated and widest:
                return after_widest, True
            end_of_value, after = _end_of_value(text, start)
            if tag >= 0:
                values[tag, 0], values[tag, 1] = start, end_of_value
            end, last_gap, gap = after, gap, 0
        is_blank = byte == _NEWLINE or (is_blank and _IS_SPACE[byte])
        at = after
    return end, False


@helper
def _read_moves(
    text: np.ndarray,
    at: int,
    size: int,
    moves: np.ndarray,
    comments: np.ndarray,
    first: int,
    preface: int,
    word: np.ndarray,
) -> tuple[int, int, int, bool]:
    """Write one game's main line into `moves` and `comments`, from row `first` on.

    What is said before the first move goes into the row `preface`. Returns the place after the
    game, the row after its last move, its result, and whether a null move ended it.
    """
    row, result, kind = first, UNFINISHED, _REMARK
    written = 0  # moves, with those after a cut
    comments[preface, _EVAL] = comments[preface, _MATE] = math.nan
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
            if not (depth or is_cut):
                _read_commands(text, at, after, comments, row - 1 if row > first else preface)
        elif _HIDES_LINE[byte]:
            after = _end_of_line(text, at)
        elif byte == _OPEN_LINE:
            opened, depth = opened if depth else at, depth + 1
        elif byte == _CLOSE_LINE and depth:
            opened, depth = opened if depth > 1 else -1, depth - 1
        elif (byte == _OPEN_TAG and _begins_game(text, at)) or (
            written and _three_bytes(text, at) in _FENCES
        ):
            break
        elif not depth:
            kind, action, after = _read_token(text, at, word, kind == _NUMBER)
            if kind <= DRAW:
                result, at = kind, after
                break
            if kind == _NUMBER and byte == _ONE and after == at + 1 and written >= 2:
                break  # Here begins a game with no tags, after one with no result.
            written += kind in (_MOVE, _NULL_MOVE)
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
def _read_token(
    text: np.ndarray, at: int, word: np.ndarray, follows_number: bool
) -> tuple[int, int, int]:
    """The kind of the word here, its action if it is a move, and the place after it."""
    after = at
    while _IS_DIGIT[text[after]]:
        after += 1
    if after > at and text[after] == _POINT and text[at] != _ZERO:  # Up to half of all words are.
        return _NUMBER, NOT_A_MOVE, after
    after, length = _read_word(text, at, word)
    action = parse_move(word, length) if length < _LONGEST_WORD else NOT_A_MOVE
    # In "2. N f3", the N marks no novelty, and no pawn moves.
    if action != NOT_A_MOVE or (follows_number and length == 1 and _IS_LETTER[word[0]]):
        return _MOVE, action, after
    result, end = _read_result(text, at)
    if result != UNFINISHED:
        return result, action, end
    return _kind_of_word(word, length), action, after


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
            if byte == _OPEN_LINE and length > 1 and _PRECEDES_PROMOTION[word[length - 1]]:
                byte, after = _character(text, after)  # as in b8(Q)
                if not (_IS_LETTER[byte] and text[after] == _CLOSE_LINE):
                    return at, length
                after += 1
            elif length == 1 and text[start] >= 128 and _IS_PIECE[word[0]]:
                while _IS_SPACE[byte]:  # as in ♘ f3
                    byte, after = _character(text, after)
                if not _FOLLOWS_PIECE[byte]:
                    return at, length
            else:
                return at, length
        if _three_bytes(text, at) == _EN_PASSANT:
            after = at + 3
        elif length < _LONGEST_WORD:
            word[length] = byte
            length += 1
        at = after


@helper
def _read_result(text: np.ndarray, at: int) -> tuple[int, int]:
    """The result here, as in 1:0, 0 - 1 or 0.5-0.5, or `UNFINISHED`; and the place after it."""
    halves = 0  # of a point, for both sides
    for side in range(2):
        byte, after = _character(text, at)
        if byte == _HALF:
            own = 1
        elif byte not in (_ZERO, _ONE):
            return UNFINISHED, at
        elif _three_bytes(text, at) == _ONE_HALF or (
            byte == _ZERO and text[after] in (_POINT, _COMMA) and text[after + 1] == _FIVE
        ):
            own, after = 1, at + 3
        else:
            own = 2 * (byte - _ZERO)
        halves, at = halves + own, after
        byte, after = _character(text, _past_blanks(text, at) if side == 0 else at)
        if side == 0 and byte in (_MINUS, _COLON):
            at = _past_blanks(text, after)
        elif side == 1 and halves == 2 and _ENDS_WORD[byte]:
            return WHITE_WINS if own == 0 else DRAW if own == 1 else BLACK_WINS, at
        else:
            break
    return UNFINISHED, at


@helper
def _past_blanks(text: np.ndarray, at: int) -> int:
    while text[at] == _BLANK:
        at += 1
    return at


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
        byte = text[np.uint64(place)]  # An unsigned index needs no check for a negative one.
        if byte == _CLOSE_COMMENT:
            return place + 1, True
        if byte == _NEWLINE and _begins_game(text, place + 1):
            code, _ = _read_name(text, _tag_name(text, place + 1))
            if _index(_TAG_CODES, code) >= 0:
                return place + 1, False
    return size + 1, False


@helper
def _tag_name(text: np.ndarray, at: int) -> int:
    """The place of the name of the tag that opens here, or 0 if none does."""
    if text[at] != _OPEN_TAG:
        return 0
    at = _past_blanks(text, at + 1 + (text[at + 1] == _OPEN_TAG))
    return at if _IS_LETTER[text[at]] else 0


@helper
def _read_name(text: np.ndarray, at: int) -> tuple[int, int]:
    """For the tag's name here, its `_tag_code` or −1, and the place of its value."""
    code = 0
    while _IS_IN_NAME[text[at]]:
        code = (code * _CODE_FACTOR + int(np.int64(text[at]) | _LOWER_CASE)) & _CODE_MASK
        at += 1
    byte, _ = _character(text, at)
    return code if _IS_SPACE[byte] else -1, _past_blanks(text, at)  # unlike White-Team


@helper
def _index(codes: np.ndarray, code: int) -> int:
    for index in range(len(codes)):
        if code == codes[index]:
            return index
    return -1


@helper
def _begins_game(text: np.ndarray, at: int) -> bool:
    """Whether a tag opens here whose value is in quotes, unlike a remark in square brackets."""
    name = _tag_name(text, at)
    if name == 0:
        return False
    _, value = _read_name(text, name)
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
            end, at = at, _past_blanks(text, at)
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
        if text[np.uint64(place)] != _PERCENT or text[place - 1] != _OPEN_TAG:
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
