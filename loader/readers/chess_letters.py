"""Chess games whose pieces have the letters of another language.

R is a rook in English, a king in French and a knight in Finnish. So a game is read only if, in
every language in which all of its moves are legal, they are the same moves.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from loader.games.chess import replay_games
from loader.games.chess_fen import Start
from loader.games.chess_moves import NOT_A_MOVE
from loader.readers.chess_scanner import Scanned, scan
from loader.table.positions import starts_of

UNCLEAR = -3  # the action for the first move that depends on a language which is not known

_ENGLISH = b"KQRBN"
_ALPHABETS = (
    b"KDTLS",  # German, Danish, Norwegian and Swedish
    b"KDTLP",  # Dutch
    b"KDTLR",  # Finnish
    b"RDTFC",  # French
    b"RDTAC",  # Italian and Spanish
    b"RDTBC",  # Portuguese
    b"RDTNC",  # Romanian
    b"KDVSJ",  # Czech
    b"KLVOR",  # Estonian
    b"KVBFH",  # Hungarian
    b"KDHBR",  # Icelandic
    b"KHWGS",  # Polish
)
_MOVER = re.compile(rb"(?<![A-Za-z])[A-Z](?=[a-h]?[1-8]?(?:[x:-]|\xc3\x97)?[a-h][1-8])")
_PROMOTED = re.compile(rb"(?<=[a-h][18])[=/(]{0,2}[A-Z]")
_LONGEST_MOVE = 12  # bytes
_PAWN, _NO_PIECE = b"PX"


def in_english(data: bytes, found: Scanned, starts: Sequence[Start | None]) -> tuple[Scanned, int]:
    """What was `found` in `data`, as if its letters were English, and how many games that changed.

    A game whose start is None is left as it is.
    """
    initials = np.frombuffer(data, np.uint8)[found.places]
    ends = np.cumsum(found.lengths)  # of each game's moves
    odd = np.flatnonzero((initials == _PAWN) | (found.actions == NOT_A_MOVE))
    translated: dict[int, bytes] = {}  # by their places
    unclear = []
    for game in np.unique(ends.searchsorted(odd, "right")).tolist():
        places = found.places[ends[game] - found.lengths[game] : ends[game]].tolist()
        start = starts[game]
        if start is None or not _may_be_foreign(data, places):
            continue
        begin = found.begins[game]
        text = data[begin : found.begins[game + 1] if game + 1 < len(ends) else found.used]
        letters = _letters(data, places)
        readings = dict(_legal_readings(text, set(letters.values()), start))
        if len(readings) == 1:
            if text not in readings.values():
                translated[begin] = readings.popitem()[1]
        elif readings or not _has_english(letters):
            # Every alphabet that has a K means the king by it.
            turns = [turn for turn, letter in letters.items() if letter != ord("K")]
            unclear += [(game, turn) for turn in turns[:1]]
    if translated:
        english = bytearray(data[: found.used])
        for begin, text in translated.items():
            english[begin : begin + len(text)] = text
        found = scan(bytes(english), is_last=True)._replace(tags=found.tags)
    firsts = starts_of(found.lengths)
    for game, turn in unclear:
        found.actions[firsts[game] + turn] = UNCLEAR
    return found, len(translated)


def _letters(data: bytes, places: list[int]) -> dict[int, int]:
    """The letters that the moves in these places begin with, by their turns."""
    return {turn: data[place] for turn, place in enumerate(places) if _MOVER.match(data, place)}


def _has_english(letters: dict[int, int]) -> bool:
    return any(letter in b"QN" for letter in letters.values())


def _may_be_foreign(data: bytes, places: list[int]) -> bool:
    """Scanning stops at a letter that is not English, except at P, which is a pawn there."""
    last = data[places[-1] : places[-1] + _LONGEST_MOVE].split()[0]
    found = _MOVER.match(last) or _PROMOTED.search(last)
    if found and found[0][-1] not in _ENGLISH + b"P":
        return True
    letters = _letters(data, places)
    return _PAWN in letters.values() and not _has_english(letters)


def _legal_readings(text: bytes, letters: set[int], start: Start) -> Iterator[tuple[bytes, bytes]]:
    """The moves' numbers and the English text, for each language in which the game is legal."""
    movers = [found.start() for found in _MOVER.finditer(text)]
    promoted = [found.end() - 1 for found in _PROMOTED.finditer(text)]
    readings = [text]
    for alphabet in filter(letters.issubset, _ALPHABETS):
        meanings, english = dict(zip(alphabet, _ENGLISH, strict=True)), bytearray(text)
        for place in movers:
            english[place] = meanings.get(text[place], _NO_PIECE)
        for place in promoted:  # It may be English all the same, or the N of a novelty.
            english[place] = meanings.get(text[place], text[place])
        readings.append(bytes(english))
    for reading in readings:
        found = scan(reading, is_last=True)
        actions = found.actions[: found.lengths[0]]
        replays, _, illegal = replay_games([start], actions, found.lengths[:1])
        if not illegal[0]:
            yield replays.moves.tobytes(), reading
