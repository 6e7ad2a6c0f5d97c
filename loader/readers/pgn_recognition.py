"""Which game a PGN file holds. With no piece's letter, chess can look like two of the others."""

import re

from loader.errors import DataError
from loader.games import Breakthrough, Chess, Othello
from loader.readers.format import Head

_TAG = re.compile(r'\[\s*+[A-Za-z]\w*+\s++["“]')
# Tags and comments, which may quote any move. A comment that is never closed ends before a tag.
_REMARKS = re.compile(
    r'\[\s*+\w++\s++"[^\]\n]*+|^[;%].*|\{(?:[^}\n]++|\n(?!\[\w++ "))*+\}?', re.MULTILINE
)
_PIECES_MOVE = re.compile(
    r"(?:\d\.|[a-h][1-8]\s)\s*+(?:(?:[ACDFGHJKLNP-TVW]|[♔-♟]\W{0,2})(?:[a-h][1-8]?)?[x-]?[a-h][1-8]"
    r"|O-O)\b"
)
# Gomocup lists its results in PGN, with nothing but "1. d4 d5" for every game.
_CHESS_START = re.compile(
    r"(?<![\w.-])(1\.\s*+(?!d4 d5 [01*])[a-h][34]|[a-h]2[a-h][34]|[bg]1[acfh]3)(?![\w-])"
)
_CHESS_TAG = re.compile(r'\[ECO "[A-E]\d\d|\[FEN "[^"]*K')
_LIKELY_CHESS_TAG = re.compile(r'\[(ECO|Variant) "')
# In chess too, c5 may follow d3 or c4. But only there is the next move on the third or fourth rank.
_OTHELLO_START = re.compile(
    r"\b1\.\s*+(?:(?:d3|c4)\s++(?:c3|e3|c5(?!\s++2\.\s*+[a-h][34]))|(?:f5|e6)\s++(?:f4|d6|f6))\b",
    re.IGNORECASE,
)
_BREAKTHROUGH_TAG = re.compile(r'brkthr|\[(Event|Game|Variant) "+breakthrough"', re.IGNORECASE)
_LONG_START = re.compile(r"\b1\.\s*+[a-h]2-[a-h][34]\b", re.IGNORECASE)
_LONG_MOVE = re.compile(r"\b([a-h])([1-8])-([a-h])([1-8])\b")
_CELL = re.compile(r"[a-z]\d", re.IGNORECASE)
_FOREWORD = re.compile(r'\ufeff?\s*+\{\s*+[^"\\][^}]*+')  # unlike JSON and RTF
_LONG_HEAD = 4096  # bytes, so that the moves may lie beyond it


def game_in(head: Head) -> str | None:
    """The name of the game, or None if this is not PGN of chess, Othello or Breakthrough."""
    has_tags, is_long = bool(_TAG.search(head.text)), len(head.data) > _LONG_HEAD
    has_foreword = is_long and bool(_FOREWORD.fullmatch(head.text))
    if not (has_tags or has_foreword or any(line.startswith("1.") for line in head.lines)):
        return None
    read_as, moves = head.wanted.read_as, _REMARKS.sub(" ", head.text)
    if head.named and read_as:
        return read_as
    if head.expected == Chess.name or _PIECES_MOVE.search(moves):
        return Chess.name
    if not read_as and _BREAKTHROUGH_TAG.search(head.text):
        return Breakthrough.name
    if head.expected in (Breakthrough.name, Othello.name):
        return head.expected
    if _CHESS_TAG.search(head.text):
        return Chess.name
    if not read_as and _LONG_START.search(moves):
        return _game_of_pawns(moves, head)
    if not read_as and _OTHELLO_START.search(moves):
        return Othello.name
    # Of these games, it is chess that has pages of notes before its first move.
    has_preface = is_long and (has_foreword or '[Event "' in head.text) and not _CELL.search(moves)
    if has_preface or _CHESS_START.search(moves) or _LIKELY_CHESS_TAG.search(head.text):
        return Chess.name
    return None


def _game_of_pawns(moves: str, head: Head) -> str:
    """Chess or Breakthrough, by the first move such as a2-a4 or a2-b3 that only one of them has."""
    for move in _LONG_MOVE.findall(moves.lower()):
        file, rank, new_file, new_rank = map(ord, move)
        if abs(new_rank - rank) != 1 or abs(new_file - file) > 1:
            return Chess.name
        if new_file != file and chr(rank) not in "18":  # From there, it may be a bishop.
            return Breakthrough.name
    if head.wanted.game:
        return Chess.name if head.wanted.game == Chess.name else Breakthrough.name
    raise DataError(
        f"{head.name} begins with moves that fit both chess and Breakthrough. "
        "Give --read-as chess or --read-as breakthrough."
    )
