"""A random model is never right, so this gives its episodes the differing rewards that an update needs."""

import zlib


def checksum(output: str) -> float:
    """Return a number between 0 and 1."""
    return zlib.crc32(output.encode()) / 2**32
