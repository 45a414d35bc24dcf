"""Communication between the ranks of a save or load."""
