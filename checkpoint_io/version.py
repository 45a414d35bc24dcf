"""The library's version and that of the on-disk format."""

LIBRARY_VERSION = "0.1.0"
FORMAT_VERSION = 4
"""The highest format version that this release reads."""
BASE_FORMAT, TILED_FORMAT, TYPED_FORMAT, PIECES_FORMAT = 1, 2, 3, 4
"""Each file states the lowest format version that can read it."""
