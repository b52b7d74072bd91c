"""Pair the layers of two implementations of one model by their place in the dataflow.

Everything here works on records, so it needs neither torch nor weights. In the order of the work:

    weights.py      finds the values that are computed from weights alone
    uses.py         says what each op does with a weight, whatever its spelling
    fused.py        splits a fused projection into the pieces that go different ways
    routes.py       marks the ops between two uses of weights
    wiring.py       defines the graph of these uses; `building.py` or `coarse.py` makes it
    experts.py      tells the experts of a mixture apart
    alignment.py    pairs the nodes of two such graphs, with `fronts.py` and `ties.py`
    pairing.py      turns paired nodes into pairs of layers
    transfers.py    says which elements go where, with `columns.py` and `unused.py`
    doubts.py       finds the notes, and `summary.py` words the pairs

`operands.py` reads recorded ops, and `moves.py` repeats their views and slices on NumPy arrays.
"""
