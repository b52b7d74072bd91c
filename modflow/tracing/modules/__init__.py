"""The model's modules during a run: their names and roles, seeing their calls, restoring them."""
