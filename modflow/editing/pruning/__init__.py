"""Find the channels of a model that must change together, and build models with fewer of them.

This package is behind `Trace.channel_groups`, `Trace.pruning_plan` and `Trace.prune`. The model
below splits the 6 outputs of layer `a` into 3 heads of 2 channels:

    >>> import modflow
    >>> from torch import nn
    >>> class Net(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.a, self.b = nn.Linear(8, 6), nn.Linear(6, 5)
    ...         self.heads, self.head_dim = 3, 2
    ...
    ...     def forward(self, x):
    ...         y = self.a(x).view(-1, self.heads, self.head_dim)
    ...         return self.b(y.softmax(-1).flatten(1))
    >>> traced = modflow.trace(Net(), (1, 8))

1. **Axes.** Tensor dimensions whose indices correspond one to one share an *axis*. Here the rows of
   `a.weight`, `a.bias` and the output of `a` are one axis of size 6. The `view` makes that axis the
   product of an axis of 3 and an axis of 2, and `flatten` does the same for the columns of
   `b.weight`. An axis that must not change, such as the model's input, is *fixed*.

2. **Units.** A *unit* is a smallest set of indices, across all axes, that can be removed. Here it
   is a head: one index of the axis of 3, two rows of `a` and two columns of `b`.

3. **Groups.** Units that are laid out alike form a *group*, and can be removed or reordered freely.

    >>> group = traced.channel_groups()[0]
    >>> group.name, group.size, [(member.path, member.dim) for member in group.members]
    ('a', 3, [('a.weight', 0), ('a.bias', 0), ('b.weight', 1)])
    >>> group.members[0].indices
    [[0, 1], [2, 3], [4, 5]]

4. **Numbers in the Python code.** The graph has only `view(-1, 3, 2)`, which would fail on fewer
   heads. So the model is traced a second time, with integers that remember their origin. That
   gives the equation "`self.heads` equals the size of the axis of 3", which can be solved for
   `self.heads`. Had the code said `view(-1, 3, 2)`, the channels would be fixed. Steps 1 to 3 work
   on this second trace, and step 2 is repeated until the equations allow every free group to
   change.

5. **Surgery.** The model is copied, with sliced tensors and updated attributes.

    >>> pruned = traced.prune(keep={"a": [0, 2]})
    >>> pruned.heads, pruned.head_dim, pruned.a
    (2, 2, Linear(in_features=8, out_features=4, bias=True))

6. **Check.** Before the copy is returned, it is traced on the example input. It must run the same
   ops as the original, with the shapes that the axes predict and otherwise the same arguments.

The files, in the order in which they are used:

    tracked_int.py    the integer that remembers how it was computed
    number_trace.py   the second trace, which hands such integers to the model
    following.py      step 1: applies the rule of each op, from `tracing/ops/channels/`
    units.py          step 2, and which units are alike
    equations.py      step 4: solves for attributes, and restricts groups where that fails
    branches.py       tells a check of values from a branch to layers that did not run
    groups.py         runs all of the above, and gives each group its name, members and cost
    roles.py          whether a weight produces units, consumes them or acts on each alone
    selection.py      which groups `only` and `skip` choose
    budgets.py        how many units each keeps, for a ratio or a budget
    scores.py         which units those are: by weight norm, or as measured on data
    plans.py          the options of a plan, and the validation of a user's own
    surgery.py        step 5
    descriptive.py    new values for attributes that `forward` does not use, such as `out_features`
    constructors.py   finds such attributes by the constructor argument that set them
    timm_widths.py    ties the widths that timm models declare to the tensors of the run
    comparison.py     compares the run of a pruned copy with the original's
    decisions.py      keeps those two runs in step where the model branches on values
    scales.py         fixes the groups whose size becomes a number that step 4 cannot see
    checks.py         step 6, and the warning about layers and tensors that were not used
    resetting.py      gives units new weights in place, for `Trace.reset_units`
    config_builds.py  builds weightless transformers models from changed configs
    config_fields.py  learns from such builds which values a pruned model's config needs
    configs.py        proves that config and gives it to the pruned model, or warns
    prune.py          the entry points
"""
