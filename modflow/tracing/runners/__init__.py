"""The runners, which carry out the ops of a run. All that differs between kinds of run is here.

The recorder passes each op to one of these as an `OpCall`:

- `real.py` has the base class `Runner`, which computes every op. `offloaded.py` does the same for a
  model with offloaded weights.
- `meta.py` makes a shape-only run, which skips every op that depends on a weight. It gets the
  layouts of the results from `inference.py`, which builds on `meta_kernels.py`.
- `symbolic.py` runs on fx proxies, when there is no example input.

After a shape-only run, `leaks.py` finds the meta tensors that are still held, as by a cache, and
has `interpreter.py` compute their true values.
"""
