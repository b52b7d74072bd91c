"""Handles a model's modules during a run: names them, intercepts their calls and restores them.

The model itself runs, not a copy. Before the run:

- `snapshot.py` saves the model's state, and `random_state.py` that of the random generators.
- `prepare.py` sets the mode and adapts lazy modules and parallel wrappers. `offload.py` removes
  accelerate's hooks.
- `sites.py` lists every name of each module and weight, and `layers.py` decides which modules are
  layers.

During the run, `intercept.py` routes each module call to the tracer, and `calls.py` keeps the stack
of calls. Afterwards, `inventory.py` makes the record's tables of modules and weights.

Three files serve editing: `states.py` saves a layer's attributes as they were at its call,
`copies.py` copies modules without copying their weights, and `writes.py` guards those weights.
"""
