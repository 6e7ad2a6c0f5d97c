"""The time that a chess player had, from PGN's TimeControl and its [%clk] comments."""

import math
import re

import numpy as np

from loader.table.positions import Arrays

# As in 300+3, 40/7200:3600 or 10.5+0.1. Only the first period is read. In 90:30, the colon may
# part minutes from seconds.
_TIME_CONTROL = re.compile(
    r"(?P<moves>\d{1,3}/)?(?P<base>\d{1,7}(?:\.\d+)?)(?:\+(?P<increment>\d{1,5}(?:\.\d+)?))?"
    r"(?::(?(moves)[\d/+.]+|[\d/+.]{3,})|:\*\d+)*",
    re.ASCII,
)
_SLACK = 60  # seconds that a clock may gain by rounding, a second increment or an opponent's gift
_LEAST_START = 3  # seconds, on Lichess, where the base time is 0
_LEAST_TO_HALVE = 15  # seconds: Lichess's shortest base time

Control = tuple[float, float, bool]  # base time, increment, and whether each move gets that base


def time_control(value: str) -> Control:
    period = _TIME_CONTROL.fullmatch(value)
    if not period:
        return math.nan, math.nan, False
    return float(period["base"]), float(period["increment"] or 0), value == "1/" + period["base"]


def times(controls: np.ndarray, game: np.ndarray, ply: np.ndarray, after: np.ndarray) -> Arrays:
    """`base_time`, `increment` and `clock` in seconds or NaN, for n positions of g whole games.

    Args:
        controls: float32 (g, 4): a `Control`, and whether a player may have gone "berserk".
        game: int64 (n,), ascending.
        ply: int64 (n,): the moves before each position, with those before a FEN.
        after: float32 (n,): the mover's [%clk] after the move, or NaN.
    """
    base, increment, is_per_move, may_berserk = controls.T
    unit = _units(base, increment, game, ply, after)
    base, increment = base * unit, np.where(np.isnan(unit), unit, increment)

    clock = np.full_like(after, math.nan)
    clock[2:] = np.where(game[2:] == game[:-2], after[:-2], clock[2:])
    firsts = np.flatnonzero(ply < 2)
    firsts = firsts[~np.isnan(after[firsts])]
    own = game[firsts]
    clock[firsts] = _starting_times(base[own], increment[own], may_berserk[own] > 0, after[firsts])

    base, increment = base[game], increment[game]
    # Time was added, as for a new period. Programs differ in which move's comment first shows it.
    clock[after > clock + increment + _SLACK] = math.nan
    if is_per_move.any():
        clock = np.where(is_per_move[game], base, clock)
    return {"base_time": base, "increment": increment, "clock": clock}


def _units(
    base: np.ndarray, increment: np.ndarray, game: np.ndarray, ply: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """float32 (g,): 60 where a game's first [%clk] shows that its base time is in minutes.

    It is 1 where seconds fit, or nothing shows, and NaN where neither fits.
    """
    units = np.ones(len(base), np.float32)
    noted = np.flatnonzero(~np.isnan(after))
    firsts = noted[np.diff(game[noted], prepend=-1) > 0]
    own = game[firsts]
    # The clock without its increments. Some clocks add one more, before the first move.
    least = after[firsts] - increment[own] * (ply[firsts] // 2 + 2)
    fits_minutes = (20 * base[own] < least) & (least <= 61 * base[own])
    fits_seconds = least <= 2 * base[own] + _SLACK  # Later periods add less than the first.
    units[own] = np.select([fits_minutes, fits_seconds], [60, 1], math.nan)
    return units


def _starting_times(
    base: np.ndarray, increment: np.ndarray, may_berserk: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """The clocks before first moves. On Lichess those take no time, so `after` shows the start."""
    is_halved = may_berserk & (base >= _LEAST_TO_HALVE) & (abs(after - base / 2) <= 0.5)  # rounded
    with_no_base = np.where(after == np.maximum(increment, _LEAST_START), after, math.nan)
    return np.select([is_halved, base == 0], [base / 2, with_no_base], base)
