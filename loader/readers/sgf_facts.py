"""What an SGF game says about itself: players, result, komi and rule."""

import math
import re
import unicodedata

from loader.dataset.origins import Players
from loader.games import BLACK, WHITE
from loader.games.gomoku import Rule, rule_named
from loader.readers.sgf_syntax import Tree

_NAMES = (b"GM", b"SZ", b"KM", b"RE", b"RU", b"HA", b"CA", b"PB", b"PW", b"BR", b"WR")
_LONGEST = 200  # bytes of a value that are looked at

_FOX = (b"foxwq", b"YuanYu")  # as `AP`
# Chinese servers count in stones, each worth two points, and Fox writes hundredths.
_IN_STONES = {2.75: 5.5, 3.25: 6.5, 3.75: 7.5}
_IN_HUNDREDTHS = {275: 5.5, 325: 6.5, 350: 7.0, 375: 7.5, 550: 5.5, 650: 6.5, 750: 7.5}
_MOST_KOMI = 50  # Any other whole number from here on is in some server's unknown unit.
_NUMBERED_RULES = {"0": Rule.FREESTYLE, "1": Rule.STANDARD, "4": Rule.RENJU}  # by c-gomoku-cli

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
            if key in _NAMES
        }

    def __getitem__(self, name: str) -> str:
        """A value that should be ASCII, or ""."""
        return self._values.get(name, b"").decode("latin-1").strip()[:_LONGEST]

    def text(self, name: str) -> str:
        """A value that may be in any character set, or ""."""
        value = self._values.get(name, b"")[:_LONGEST]
        # Tools that turn a file into UTF-8 leave its `CA` as it was.
        for charset in ("utf-8", self["CA"]):
            try:
                return re.sub(r"\\(.)", r"\1", value.decode(charset)).strip()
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
        return _NUMBERED_RULES.get(self["RU"]) or rule_named(self["RU"])

    @property
    def score(self) -> float:
        """For Black, or NaN."""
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
    def komi(self) -> float | None:
        """In points, or None if it is not stated or its unit is unknown."""
        if not re.fullmatch(r"[-+]?\d{1,4}([.,]\d*)?", self["KM"], re.ASCII):
            return None
        komi = float(self["KM"].replace(",", "."))
        root = self._tree.nodes[0]
        from_fox = any(key == b"AP" and value.startswith(_FOX) for key, value, _ in root)
        if komi == 0 and from_fox and not self.handicap:
            return None  # Fox writes 0 for even games too, some of which end in half a point.
        if known := (_IN_STONES | _IN_HUNDREDTHS).get(komi):
            return known
        if abs(komi) >= _MOST_KOMI and komi.is_integer():
            return komi / 100 if from_fox and komi % 50 == 0 else None
        return komi
