"""The library's version and that of the on-disk format."""

LIBRARY_VERSION = "0.1.0"
FORMAT_VERSION = 1
