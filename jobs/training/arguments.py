"""Types for the jobs' flags. argparse turns their `ValueError` into a usage message."""

import math


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def count(text: str) -> int:
    positive(text)
    return int(text)
