"""Finding the blocks that a model repeats, so that every output can show them once."""
