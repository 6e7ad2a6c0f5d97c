"""Raw history → tensors: one file an encoding."""

from loader.encodings.boards import Boards
from loader.encodings.encoder import Encoder
from loader.encodings.planes import Planes

ENCODERS: dict[str, type[Encoder]] = {"planes": Planes, "boards": Boards}
