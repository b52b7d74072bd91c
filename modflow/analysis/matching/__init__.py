"""Pair the layers of two implementations of one model by their place in the dataflow.

Everything here works on records, so it needs neither torch nor weights. In the order of the work:

- `weights.py` finds the values that are computed from weights alone.
- `uses.py` says what each op does with a weight, in terms that do not depend on its spelling.
- `fused.py` splits a fused projection into the pieces that go different ways.
- `wiring.py` defines the graph of these uses, and `building.py` makes it from a record.
- `alignment.py` pairs the nodes of two such graphs, and `ties.py` tells lookalikes apart.
- `pairing.py` turns the paired nodes into pairs of layers, and `summary.py` words them.
- `transfers.py` says which elements of one state dict go where in the other.

`moves.py` repeats recorded views and slices on NumPy arrays, to follow single elements.
"""
