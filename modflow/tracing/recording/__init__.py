"""The parts of the `Tracer` that turn a running model into fx nodes and notes.

Each op takes this path:

- `recorder.py` receives the op from torch, and works out what it reads and writes.
- `executor.py` saves the older tensors that the op may change, and has a runner carry it out.
- `builder.py` adds the op's node to the graph, or to the body of the running layer.
- `dataflow.py` remembers that node as the producer of the op's results.

The other files add to that:

- `boundary.py` makes the nodes for the arguments and results of the model and its layers.
- `shortcut.py` records a stock layer in a shape-only run without entering it.
- `grad_mode.py` follows where the model turns gradients off.
- `source_lines.py` and `call_site.py` find the model's line of code, and what it does with a value.
- `limits.py` ends a run that would not end by itself.
- `notes.py` collects what the tracer could not see, and `outside_writes.py` finds writes to tensors
  that the model does not own.
- `for_editing.py` and `assignments.py` serve only `modflow.trace`, and `observing.py` observers.
"""
