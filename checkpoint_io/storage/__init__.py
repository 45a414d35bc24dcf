"""The only code that touches a checkpoint's files."""
