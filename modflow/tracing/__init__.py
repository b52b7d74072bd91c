"""Everything that touches torch: from a model and an example input to a plain record."""
