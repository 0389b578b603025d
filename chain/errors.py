"""The errors that the toolkit raises. Commands print their message as one line, with no traceback."""

from cudamatrix.errors import ChainError

__all__ = ["ChainError", "DataError", "FormatError", "OptionError"]


class FormatError(ChainError):
    """A file is damaged, cut off, or not of the kind expected."""


class DataError(ChainError):
    """The inputs are well formed, but unusable or do not belong together."""


class OptionError(ChainError, ValueError):
    """An option or argument is unknown, malformed or out of range."""
