"""Follows one run of a model, and turns it into an fx graph and then into a plain `Record`.

A trace passes through these parts in order:

- `start.py` is the entry point. With `inputs/` it decides what to call and on which input.
- `attempts.py` chooses how to run the model, and tries again if another kind of run can do better.
- `tracer.py` follows one run. It handles the module calls and delegates the rest: `modules/` names,
  intercepts and restores the modules, `recording/` adds a node for each op, and `runners/` carries
  the ops out, for real, on shapes alone or on fx proxies.
- `lowering/` turns the finished graph into a `Record`.

The other files serve those parts:

- `facts.py` defines what the graph's nodes hold in `meta`, and `dependencies.py` walks the graph.
- `public_meta.py` adds the `meta` entries that users and fx's tools read.
- `ops/` holds all knowledge of particular torch ops, and `torch_compat.py` every private torch API.
- `overrides.py` replaces two functions of torch that no mode can handle.
- `nested.py` finds and replaces the tensors inside arguments and results.
- `replay.py` has the functions that nodes call where fx cannot express what the model did.
- `observer.py` lets other code watch a run's calls and their tensors.
- `failure.py` explains a failed run, `coverage.py` finds the parts of a model that never ran, and
  `progress.py` shows a status line during a slow trace.
"""
