"""Makes the modules that `Trace.extract` returns, which are called *parts*.

A *head* is a part made without `inputs=`. It takes the model's own arguments. A *tail* is a part
made with `inputs=`. It takes the results of the calls named there.

    >>> import modflow, torch
    >>> from torch import nn
    >>> class Net(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.a, self.b, self.c = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)
    ...
    ...     def forward(self, x):
    ...         return self.c(self.b(self.a(x)).relu())
    >>> model, x = Net(), torch.ones(5, 4)
    >>> traced = modflow.trace(model, (1, 4))
    >>> head, tail = traced.extract("a"), traced.extract("c", inputs="a")
    >>> [name for name, _ in tail.named_children()], torch.equal(tail(head(x)), model(x))
    (['b', 'c'], True)

A slice of the traced graph would hold for only one input size and one branch. So a part runs the
model's own `forward`, on a copy of the model that shares its weights. The graph only tells which
calls and weights are needed. The weights that are not needed become *absent tensors*, which have a
shape and no values. An op on an absent tensor computes only the shape of its result.

`head(x)` runs `Net.forward(x)` until a hook on `a` has that layer's result, and stops there.
`tail(y)` has no `x`, so it goes through these steps:

1. It makes a *placeholder* for `x`: an absent tensor of shape (5, 4). It knows that shape because
   `y` came from a head. Otherwise it would infer the shape from that of `y`.
2. It calls `Net.forward` with the placeholder. `a` is *skipped*: it runs on absent tensors.
3. The hook on `a` replaces that layer's absent result with `y`.
4. `b`, `relu` and `c` run for real, and the hook on `c` collects the output.

If an absent tensor reaches an output, or needed code branches on its values, the run stops. The
part then takes the missing weights from the model, or raises an error that names what it lacks.

Making a part:

- `build.py` is the entry point, and puts the part together.
- `places.py` finds the call or op that a user's name stands for.
- `needs.py` finds the nodes and calls that the outputs need.
- `cuts.py` checks that no skip connection bypasses a tail's inputs.
- `caches.py` finds the further weights that lie behind a cache which `train` resets.
- `weights.py` decides which weights the part lists, keeps or leaves out.
- `extraction.py` holds the outcome: the copy of the model, and the plan for running it.

Calling a part:

- `module.py` has the `nn.Module` that the user gets.
- `listing.py` makes that module show only the needed submodules and weights.
- `tail.py` calls a tail, with placeholders whose sizes come from `heads.py` or `sizes.py`.
- `trials.py` tests what a run has assumed, by running the part again.
- `draws.py` warns if a tail draws its head's random numbers again.
- `missed.py` finds the updates of state that a part does not make. `triggers.py` looks for those
  that only a later call would make.
- `flags.py` keeps a flag such as `merged` in step with the shared weights that it describes,
  and `flag_search.py` finds such flags.
- `endings.py` tells `triggers.py` and `flag_search.py` when a run has passed the last output.
- `hooks.py` intercepts the module calls, and `run.py` decides what happens at each.
- `absent.py` has the absent tensor, and `absent_ops.py` carries out the ops on it.
- `indices.py` checks the indices of an op in a run at a size that the model may not take.
- `arguments.py` and `cleanup.py` keep absent tensors from the caller.
- `checkpoints.py` refuses wrong gradients.

Users save parts with `torch.save`. Read `modflow/saved.py` before you move or rename a class that
it lists, or change the fields of one.
"""

# Importing `absent_ops` sets `Absent.outside_a_run`. `absent.py` cannot import it without a cycle.
import modflow.editing.parts.absent_ops  # noqa: F401
