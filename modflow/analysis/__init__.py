"""Answer questions about a traced model: what connects, what can be fused or split, what changed.

The questions read the record, which holds the whole trace, so their answers do not depend on the
view that the user holds. Only `repeats` works on a view, because its result is drawn.
"""
