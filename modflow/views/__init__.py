"""Builds a view of a record: the nodes and edges that a `LayerGraph` shows.

`view.py` starts from the record's graph of steps, and applies these passes in order:

1. `group.py` makes one node of each module call that stays closed. `opening.py` chooses those
   calls, from the options `depth` and `open`.
2. `fold.py` decides which ops stay nodes, and assigns each of the others to a host node.
3. `reduce.py` finds the edges between the remaining nodes, and drops those that a longer path
   implies.
4. `roll.py` merges the repeated calls of each layer, if the option `roll` is set.

The passes take networkx DAGs whose nodes iterate in execution order. `costs.py` adds costs and
weight ties to the nodes, `carried.py` finds the shapes that travel along an edge, and `joins.py`
the skip connections that reduction hides.
"""
