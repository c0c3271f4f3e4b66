"""The converters share these types."""

from collections.abc import Callable
from typing import Any

from hybridlink.data.io.rows import Row

Record = dict[str, Any]
Converter = Callable[[Row, int], Record]  # A converter takes a row and its number.


class Unusable(Exception):
    """A row is well formed, but no trajectory can come of it. Rows are counted by this message."""
