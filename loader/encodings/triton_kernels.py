"""Which encodings have a Triton kernel. The others use their torch operations.

Importing this imports Triton. The kernels know the encodings, and no encoding knows its kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from loader.encodings import breakthrough_triton, lc0_triton, othello_triton, planes_triton
from loader.encodings.base import BackendEncoding, Launch, Tensors
from loader.encodings.breakthrough import BreakthroughPerspective
from loader.encodings.lc0 import Lc0
from loader.encodings.observations import Observations
from loader.encodings.othello import OthelloFeatures
from loader.encodings.planes import Planes

_LAUNCHERS: dict[str, Callable[[Any], Launch]] = {
    Planes.name: planes_triton.launcher,
    Observations.name: lambda encoding: lambda _rows, _to_play, needed: (encoding.cast(needed), {}),
    Lc0.name: lc0_triton.launcher,
    OthelloFeatures.name: othello_triton.launcher,
    BreakthroughPerspective.name: breakthrough_triton.launcher,
}


def launcher(encoding: BackendEncoding) -> Launch:
    """For a bound encoding. A user's gives only its planes, which the backend passes on to it."""
    if encoding.name in _LAUNCHERS:
        return _LAUNCHERS[encoding.name](encoding)
    return functools.partial(_by_torch, encoding)


def _by_torch(
    encoding: BackendEncoding, rows: Tensor, to_play: Tensor, needed: Tensors
) -> tuple[Tensor, Tensors]:
    area = encoding.output.game.layer_cells
    history = rows[: len(to_play), : 2 * area].contiguous().view(-1, 2, area)
    return encoding.on_device(history, to_play, needed), encoding.extras(history, to_play)
