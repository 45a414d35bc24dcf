"""Pure functions that decide which rank writes what."""
