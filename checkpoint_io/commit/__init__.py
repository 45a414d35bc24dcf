"""Making a save visible atomically, and recovering from a crash in the middle of that."""
