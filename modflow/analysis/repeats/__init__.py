"""Find the blocks that a model repeats, so that the text and the pictures can show them once.

`boxes.py` nests a graph's nodes by module. `finder.py` finds runs of boxes with the same layers and
wiring, and `equivalence.py` checks them against the trace. `modules.py` finds repeats in the module
hierarchy instead. Both searches use `subtrees.py`. Source lines play no part: blocks that are
called from different lines can still be repeats.
"""
