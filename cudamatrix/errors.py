"""The errors of the matrix layer, and the base of every error that the toolkit raises."""


class ChainError(Exception):
    """A failure that its one-line message explains: what is wrong, where, and the remedy."""


class DeviceError(ChainError):
    """The GPU that was asked for is missing or cannot be used."""


class ShapeError(ChainError, ValueError):
    """An array has the wrong shape, dtype, layout or device."""
