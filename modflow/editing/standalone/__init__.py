"""Make the plain `fx.GraphModule` that `Trace.extract(..., standalone=True)` returns.

Only the modules that enclose one of the part's outputs, or a tail's *cut*, are *opened*: the code
of their `forward` is recorded in the graph. Every other submodule is one `call_module` node, and
runs its own Python at any size and on any branch. A *whole call* is the call of such a submodule,
or of a helper function that is likewise one node. A submodule that refers to modules or weights
which the part does not hold is opened as well; `links.py` says why.

    >>> import modflow, torch
    >>> from torch import nn
    >>> class Net(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.stem = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    ...         self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 1)
    ...
    ...     def forward(self, x):
    ...         return self.b(self.a(self.stem(x).view(len(x), -1, 2)))
    >>> part = modflow.trace(Net(), (1, 4)).extract("a", standalone=True)
    >>> [node.target for node in part.graph.nodes if node.op != "call_function"]
    ['x', 'stem', 'dim', 'size', 'view', 'a', 'output']

`Net` is opened, `stem` is whole, and `len(x)` has become a node. `dim` serves an assertion on the
number of dimensions. The files, in the order of use:

    build.py        the entry point, and the error that names cuts nearby
    builder.py      takes one part through the steps below
    plan.py         which modules to open, and which helper functions to keep whole
    recorder.py     runs the model, and intercepts what the opened code calls
    steps.py        adds the node for each op or whole call
    recording.py    finds the node of each value in that run
    tampering.py    notices what that code changes without an op, such as torch's seed
    results.py      ties what a call returns to its node
    arguments.py    does the same for the arguments that a call changes
    shells.py       stands in for an opened module among those arguments
    numbers.py      the sizes that turn arithmetic into nodes, and branches into assertions
    attributes.py   follows the attributes that the opened code reads
    shared.py       knows which calls may write the state that the code shares
    access.py       finds the objects that a call may read and change, with `bytecode.py`
    holders.py      looks inside those objects
    graph.py        the graph, with each node's origin
    following.py    records again to find what else the code depends on, such as a dtype
    rehearsals.py   makes those further recordings cheap
    tails.py        lets the graph start at a cut
    probes.py       runs a tail's graph at many input sizes, under the modes in `probe_modes.py`
    scouts.py       finds out whether the code before the cut branches on a size
    tables.py       repairs what a cache has kept from those runs
    kept_numbers.py replaces the symbolic numbers that the model's code has kept from any run
    links.py        finds the submodules that refer to the rest of the model
    modes.py        merges the graphs of train and eval mode
    assembly.py     makes the module, such that it can be saved and loaded
    checks.py       runs it beside the model, on the inputs from `samples.py`
    gradients.py    finds the parameters that a backward pass would reach in each of the two
    retraining.py   empties caches, and compares the two again with other weights
    draws.py        finds the random numbers that a tail would draw again
    cautions.py     warns of what the finished part lacks

Nothing in the result refers to modflow, so torch saves it like any `GraphModule`.
"""
