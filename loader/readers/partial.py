"""--partial: the whole games or rows of a file that is cut short."""


class CutShortError(Exception):
    """A stream ends too early. `data` is what the read that met the cut had got until then."""

    def __init__(self, how: str, data: bytes = b"") -> None:
        super().__init__(how)
        self.data = data
