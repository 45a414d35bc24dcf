"""One handler for each kind of object, which turns it into a save or load request."""
