"""`booster plan`: the memory that a model needs under each plugin, found without weights or devices."""
