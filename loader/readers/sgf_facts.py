"""What an SGF game says about itself: players, result, margin, komi and rule."""

import math
import re
import unicodedata

from loader.games import BLACK, WHITE
from loader.games.gomoku import Rule, rule_named
from loader.readers.sgf_syntax import Tree
from loader.table.origins import Players

_NAMES = (b"GM", b"SZ", b"KM", b"RE", b"RU", b"HA", b"CA", b"PB", b"PW", b"BR", b"WR")
_NAMES_OF_GGF = (b"TY", b"BO", b"RB", b"RW")
_KEPT = frozenset(_NAMES + _NAMES_OF_GGF)
_LONGEST = 200  # bytes of a value that are looked at

_ESCAPE = re.compile(r"\\(?:\r\n?|\n|(.))")  # An escaped line break is no part of the text.

_FOX = (b"foxwq", b"YuanYu")  # as `AP`
# Chinese servers count in stones, each worth two points, and Fox writes hundredths.
_IN_STONES = {2.75: 5.5, 3.25: 6.5, 3.75: 7.5}
_IN_HUNDREDTHS = {275: 5.5, 325: 6.5, 350: 7.0, 375: 7.5, 550: 5.5, 650: 6.5, 750: 7.5}
_MOST_KOMI = 50  # Any other whole number from here on is in some server's unknown unit.
_NUMBERED_RULES = {"0": Rule.FREESTYLE, "1": Rule.STANDARD, "4": Rule.RENJU}  # by c-gomoku-cli
_KATAGOMO_RULE = re.compile("basicrule([A-Z0-9]+)")
_KOMI_IN_STONES = (2.75, 3.25, 3.75, 275, 325, 350, 375)

_MARGIN = re.compile(r"[a-z]++\s*+\+\s*+(\d{1,4}(?:[.,]\d++)?)", re.ASCII | re.IGNORECASE)
# A number, a fraction or both, and then a unit. A half may come before the unit or after it.
_MARGIN_IN_WORDS = re.compile(
    r"\D*?(?P<whole>\d{1,3}(?:\.\d++)?(?![\d/]))?[又\s]*+(?P<part>[13]/4|1/2|[半반])?"
    r"(?P<unit>[子目点點집])(?P<half>[半반])?[胜勝ち승负負け败敗패\s]*+"
)
_PARTS = {None: 0, "1/4": 0.25, "1/2": 0.5, "3/4": 0.75, "半": 0.5, "반": 0.5}
_NUMERAL = re.compile("[一二两三四五六七八九十百]")

_DRAW = re.compile("和棋|和局|平局|持碁|ジゴ|引き?分け?|무승부|^和$|^빅$")
# A colour, then only words for a margin or a cause, since names have colours in them too.
_VERDICT = re.compile(
    r"([黑黒흑白백])[\d\s./+:方棋番中盘盤押し目半子又點点時时間间切れ超反則则犯规規不戦战の"
    r"零一二三四五六七八九十分之불계집반시간칙기권]*+"
    r"(?:([胜勝赢贏승])|[负負败敗输輸패]|认输|認輸|投了)"
)


class Facts:
    """A game's facts. Each comes from the first node of the main line that states it."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._values = {
            key.decode(): value
            for node in reversed(tree.nodes)
            for key, value, _ in node
            if key in _KEPT
        }

    def __getitem__(self, name: str) -> str:
        """A value that should be ASCII, or ""."""
        return self._values.get(name, b"").decode("latin-1").strip()[:_LONGEST]

    def text(self, name: str) -> str:
        """A value that may be in any character set, or ""."""
        return self._decoded(self._values.get(name, b"")[:_LONGEST])

    def of_root(self, name: str) -> str | None:
        """The first value of any property of the root, or None if the root lacks it."""
        wanted = name.upper().encode()
        values = (value for key, value, _ in self._tree.nodes[0] if key == wanted)
        return next(map(self._decoded, values), None)

    def _decoded(self, value: bytes) -> str:
        # Tools that turn a file into UTF-8 leave its `CA` as it was.
        for charset in ("utf-8", self["CA"]):
            try:
                return _ESCAPE.sub(r"\1", value.decode(charset)).strip()
            except (LookupError, ValueError):
                continue
        return value.decode(errors="replace").strip()

    @property
    def players(self) -> Players:
        return Players(*map(self.text, ("PB", "PW", "BR", "WR")))

    @property
    def handicap(self) -> int:
        return int(self["HA"]) if re.fullmatch(r"\d{1,3}", self["HA"], re.ASCII) else 0

    @property
    def rule(self) -> Rule:
        if within_word := _KATAGOMO_RULE.match(self["RU"]):
            return rule_named(within_word[1])
        return _NUMBERED_RULES.get(self["RU"]) or rule_named(self["RU"])

    @property
    def score(self) -> float:
        """For Black: 1, 0, −1 or NaN."""
        result = self["RE"].upper()
        if re.match(r"(B|W|BLACK|WHITE)\s*+(\+|$)", result):
            return BLACK if result[0] == "B" else WHITE
        if result in ("0", "DRAW", "JIGO"):
            return 0
        if result.isascii():
            return math.nan
        result = unicodedata.normalize("NFKC", self.text("RE")).replace("\u2044", "/")
        winners = set()
        for colour, has_won in _VERDICT.findall(result):
            side = WHITE if colour in "白백" else BLACK
            winners.add(side if has_won else -side)
        if _DRAW.search(result):
            winners.add(0)
        return winners.pop() if len(winners) == 1 else math.nan

    @property
    def margin(self) -> float:
        """Black's lead in points at the end of a game of Go, or NaN if the game was not counted."""
        winner = self.score
        if winner not in (BLACK, WHITE):
            return winner
        points = self._plain_margin() if self["RE"].isascii() else self._margin_in_words()
        return winner * points if points > 0 else math.nan  # Fox writes W+0.0 for no count.

    def _plain_margin(self) -> float:
        if not (found := _MARGIN.fullmatch(self["RE"])):
            return math.nan
        margin = float(found[1].replace(",", "."))
        if margin % 0.5 == 0.25 and not (self.komi or 0) % 0.5:  # Only stones come in quarters.
            return 2 * margin
        is_chinese_fox = self._is_from_fox and self["RU"].lower() == "chinese"
        may_be_stones = is_chinese_fox or self._stated_komi in _KOMI_IN_STONES
        return math.nan if may_be_stones else margin

    def _margin_in_words(self) -> float:
        # The space keeps 1¼ from becoming 11/4.
        result = re.sub("(?=[¼½¾])", " ", self.text("RE"))
        result = unicodedata.normalize("NFKC", result).replace("\u2044", "/")
        found = _MARGIN_IN_WORDS.fullmatch(result)
        if not found or _NUMERAL.search(result):
            return math.nan
        margin = float(found["whole"] or 0) + _PARTS[found["part"]] + _PARTS[found["half"]]
        return 2 * margin if found["unit"] == "子" else margin

    @property
    def _is_from_fox(self) -> bool:
        root = self._tree.nodes[0]
        return any(key == b"AP" and value.startswith(_FOX) for key, value, _ in root)

    @property
    def _stated_komi(self) -> float | None:
        if not re.fullmatch(r"[-+]?\d{1,4}([.,]\d*)?", self["KM"], re.ASCII):
            return None
        return float(self["KM"].replace(",", "."))

    @property
    def komi(self) -> float | None:
        """In points, or None if it is not stated or its unit is unknown."""
        if (komi := self._stated_komi) is None:
            return None
        from_fox = self._is_from_fox
        if komi == 0 and from_fox and not self.handicap:
            return None  # Fox writes 0 for even games too, some of which end in half a point.
        if known := (_IN_STONES | _IN_HUNDREDTHS).get(komi):
            return known
        if abs(komi) >= _MOST_KOMI and komi.is_integer():
            return komi / 100 if from_fox and komi % 50 == 0 else None
        return komi
