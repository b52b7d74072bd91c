"""How ops tie the dimensions of their operands and results together."""
