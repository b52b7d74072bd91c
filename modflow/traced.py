"""Define `Trace`, the result of `modflow.trace`, from which users make new modules.

Its methods hand their work to `editing/`. They import that package only when they are called, so
that `import modflow` does not import torch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from modflow.channels import ChannelGroup
from modflow.graph import Depth, Fold, LayerGraph, from_record
from modflow.options import Limits, ViewOptions
from modflow.positions.results import Mixing, ReceptiveField
from modflow.record import Record
from modflow.undo import without_collections

if TYPE_CHECKING:
    from torch import Tensor, fx, nn, optim

    from modflow.editing.pruning.groups import ChannelAnalysis
    from modflow.editing.pruning.resetting import Resetter
    from modflow.positions.inputs import Subject
    from modflow.tracing.attempts import Outcome

Patterns = str | type | Collection[str | type]


class Trace:
    """One recorded run of a model, as `modflow.trace` returns it.

    Unlike a `LayerGraph`, a trace holds on to the model, so it can make new modules from it. Of its
    methods, only `reset_units` changes the model.

    Attributes:
        graph: The `torch.fx.Graph` of the run. Each call of a layer is a `call_module` node, whose
            `meta["body"]` is the graph of the ops inside the layer.
        notes: Remarks on the run, such as what the tracer could not see.
        run: How the model was run: "real", "shapes" or "symbolic".

    Example:
        >>> import modflow, torch
        >>> traced = modflow.trace(torch.nn.Sequential(torch.nn.Linear(4, 8)), (1, 4))
        >>> (layer,) = traced.graph.find_nodes(op="call_module")
        >>> [node.name for node in layer.meta["body"].nodes]
        ['arg', 'weight', 'bias', 'linear', 'output']
        >>> list(traced.layer_graph())
        ['<input:input>', '0', '<output>']
    """

    def __init__(self, outcome: Outcome, record: Record, limits: Limits) -> None:
        from modflow.editing.replays.build import Unedited
        from modflow.tracing.facts import run_facts
        from modflow.tracing.public_meta import add_public_meta

        self._outcome, graph, example = outcome, outcome.graph, outcome.example
        add_public_meta(run_facts(graph))
        self.graph, self.notes, self.run = graph, list(record.notes), record.run
        self._record, self._limits = record, limits
        self._facts, self._example = run_facts(graph), example
        self._unedited = Unedited(outcome)
        self._resetter: Resetter | None = None

    def layer_graph(
        self,
        *,
        depth: Depth = None,
        open: str | Collection[str] = (),
        fold: Fold = "exact",
        reduce: bool = True,
        roll: bool = False,
        limits: Mapping[str, int] | None = None,
    ) -> LayerGraph:
        """Return the graph of which layers feed which, without running the model again.

        The arguments choose the view, and are explained in `LayerGraph.view`.
        """
        options = ViewOptions(depth, fold, reduce, roll, open)
        return from_record(self._record, options, Limits.parse(limits, self._limits))

    def graph_module(self) -> fx.GraphModule:
        """Return the traced graph as a `torch.fx.GraphModule` on the model's weights and buffers.

        Calling the module gives the model's result or raises a `ModflowError`. The graph holds for
        one run only. So a call that may take another branch than the traced one, as with another
        input size or mode, is passed on to a copy of the model.
        """
        from modflow.editing.models import keeping_thread_state
        from modflow.editing.replays.build import graph_module

        return keeping_thread_state(lambda: graph_module(self.graph, self._unedited))

    def extract(
        self,
        outputs: str | Sequence[str],
        inputs: str | Sequence[str] | None = None,
        standalone: bool = False,
    ) -> nn.Module:
        """Return a module that runs a part of the model, such as a backbone or a classifier.

        Args:
            outputs: The module path or node id whose result to return, such as "layer3", or
                "layer1.0.relu:2" for a second call. With a list of names, the module returns a
                dict by name.
            inputs: The calls at which the part starts, named in the same way. The module takes
                their results, and by keyword any of the model's own inputs that it still needs.
                By default it takes the same arguments as the model.
            standalone: Whether to return a plain `torch.fx.GraphModule`, which can be compiled,
                exported, and loaded without modflow. It takes only the traced tensor arguments.

        Returns:
            A module with the parameters and buffers that the outputs need. They are the model's
            own tensors, so training the part trains the model. A standalone part has copies.

        Raises:
            ModflowError: If a name is unknown, or the outputs need a result from before `inputs`,
                as over a skip connection. With `standalone`, also if no graph can follow the code
                around the cut.

        Example:
            >>> import modflow, torch
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
            >>> traced, x = modflow.trace(model, (1, 4)), torch.ones(5, 4)
            >>> head, tail = traced.extract("1"), traced.extract("2", inputs="1")
            >>> list(tail.state_dict()), torch.equal(tail(head(x)), model(x))
            (['2.weight', '2.bias'], True)
        """
        from modflow.editing.models import keeping_thread_state
        from modflow.editing.parts.build import extract
        from modflow.editing.standalone.build import extract_standalone

        build = extract_standalone if standalone else extract
        return keeping_thread_state(lambda: build(self._outcome, self._record, outputs, inputs))

    def channel_groups(self) -> list[ChannelGroup]:
        """Find out which weights must change together when a channel is removed or reordered.

        Each call runs the model again, and so describes the model as it is now. The model may be
        on `meta`, but the trace must have had an input.

        Returns:
            A `ChannelGroup` for each set of units, such as channels or attention heads, that can
            be removed one by one. Channels that cannot change are listed too, and their `fixed`
            says why.

        Example:
            >>> import modflow
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
            >>> hidden, last, first = modflow.trace(model, (1, 4)).channel_groups()
            >>> hidden.name, hidden.size, hidden.members[-1], last.fixed
            ('0', 8, Member(path='2.weight', dim=1), "they are the model's output")
        """
        return without_collections(lambda: self._analyse_channels().public_groups())

    def unit_scores(
        self, batches: Iterable[Any], loss: Callable[[nn.Module, Any], Tensor] | None = None
    ) -> dict[str, list[float]]:
        """Measure on data how much each unit matters. The model and its gradients stay as they are.

        Args:
            batches: A list or a data loader. Without `loss`, each batch is passed to the model as
                `input_data` would be.
            loss: A function `loss(model, batch)` that runs the model that it is passed, and returns
                a scalar.

        Returns:
            A number for each unit, by the name of each free group. Without `loss` it is the size of
            the unit's activation times that of the weights that read it. With `loss` it is the size
            of the first-order estimate of how the loss changes when the unit goes.

        Example:
            >>> import modflow, torch
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2))
            >>> with torch.no_grad():
            ...     model[0].bias[1] = -100.0  # This unit is dead.
            >>> modflow.trace(model, (1, 2)).unit_scores([torch.randn(64, 2)])["0"][1]
            0.0
        """
        from modflow.editing.pruning.scores import measure
        from modflow.editing.sparing import sparing_stores

        analysis = self._analyse_channels()
        return sparing_stores(
            analysis.model, lambda: measure(analysis, self._record, batches, loss)
        )

    def pruning_plan(
        self,
        ratio: float | None = None,
        *,
        max_macs: float | None = None,
        max_params: float | None = None,
        scores: Mapping[str, Sequence[float]] | None = None,
        round_to: int = 1,
        only: Patterns = (),
        skip: Patterns = (),
    ) -> dict[str, list[int]]:
        """Choose the units to keep in each channel group, for a ratio or for a budget.

        Args:
            ratio: The share of each group's units to remove, from 0 to 1, and not the share of
                the parameters. At least one unit stays.
            max_macs: The most multiply-adds that the pruned model may take on the traced input.
            max_params: The most parameters that it may have. For either budget, each group loses
                the same share, as nearly as may be.
            scores: A number for each unit by group, as from `unit_scores`. The units with the
                lowest go. By default it is the L2 norm of their weights.
            round_to: Each pruned group keeps a multiple of this many channels.
            only: Names, globs or classes, as `find` takes them. Only groups that are named after a
                matching layer, or after one inside a matching module, are pruned.
            skip: The same, for groups to leave whole.

        Returns:
            The units that stay, by the name of each group that is pruned. This
            is plain data, which can be edited, saved as JSON and passed to `prune` as `keep`.

        Example:
            >>> import modflow, torch
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))
            >>> with torch.no_grad():
            ...     model[0].weight[[1, 3]] = 10.0
            >>> modflow.trace(model, (1, 2)).pruning_plan(0.5)
            {'0': [1, 3]}
        """
        from modflow.editing.pruning.plans import PlanOptions
        from modflow.editing.pruning.prune import make_plan

        (options := PlanOptions(ratio, max_macs, max_params, scores, round_to, only, skip)).check()
        return make_plan(self._analyse_channels(), self._record, options)

    def prune(
        self,
        ratio: float | None = None,
        *,
        keep: Mapping[str, Sequence[int]] | None = None,
        max_macs: float | None = None,
        max_params: float | None = None,
        scores: Mapping[str, Sequence[float]] | None = None,
        round_to: int = 1,
        only: Patterns = (),
        skip: Patterns = (),
    ) -> nn.Module:
        """Return a copy of the model with fewer channels.

        Give either `keep`, or the arguments from which `pruning_plan` makes it.

        Args:
            keep: Maps the name of a group from `channel_groups` to the units that stay, in their
                new order. Other groups stay whole.

        Returns:
            A model of the same class that shares no weights with the original. Attributes such as
            `num_heads` have their new values, and it has been run on the example input as a check.

        Raises:
            ModflowError: If `keep` names an unknown or fixed group or invalid units, or if the
                model's code does not work with the new sizes.

        Example:
            >>> import modflow
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
            >>> modflow.trace(model, (1, 4)).prune(keep={"0": [7, 0, 3]})[2]
            Linear(in_features=3, out_features=2, bias=True)
        """
        from modflow.editing.pruning.plans import PlanOptions, validate_plan
        from modflow.editing.pruning.prune import make_plan, prune

        options = PlanOptions(ratio, max_macs, max_params, scores, round_to, only, skip)
        options.check(keep)
        analysis = self._analyse_channels()
        keep = make_plan(analysis, self._record, options) if keep is None else keep
        return prune(analysis, validate_plan(analysis.groups, keep))

    def reset_units(
        self, units: Mapping[str, Sequence[int]], optimizer: optim.Optimizer | None = None
    ) -> None:
        """Initialize some units anew, in place. If an error is raised, the model is unchanged.

        The weights that produce the units are initialized as their layer would do it, norms return
        to their initial state, and the weights that consume the units become zero. The groups are
        found at the first call, so one trace serves a whole training run.

        Args:
            units: Maps the name of a group from `channel_groups` to the units to reset.
            optimizer: Its state for the changed slices, such as Adam's moments, is cleared.

        Example:
            >>> import modflow
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
            >>> modflow.trace(model, (1, 4)).reset_units({"0": [3, 7]})
            >>> model[2].weight[:, 3].tolist()
            [0.0, 0.0]
        """
        from modflow.editing.models import keeping_thread_state
        from modflow.editing.pruning.resetting import Resetter

        if self._resetter is None or not self._resetter.is_current():
            self._resetter = Resetter(self._analyse_channels())
        resetter = self._resetter
        keeping_thread_state(lambda: resetter.reset(units, optimizer))

    def mixing(
        self, dim: int = 0, *, causal: bool = False, input: str | None = None
    ) -> list[Mixing]:
        """Find the places where different samples or time steps come together.

        The answer is about the architecture in the traced mode, and not about the weights.

        Args:
            dim: The input's dimension along which the positions lie, such as 0 for samples.
            causal: Whether to list only the places where a later position reaches an earlier one.
            input: The name of the argument to follow. The default is the first tensor, and for
                samples every tensor that has its batch size.

        Returns:
            One `Mixing` for each module in which that happens on the way to an output, in execution
            order. A place that cannot be decided is listed too, with the reason as its `doubt`.

        Example:
            >>> import modflow
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
            >>> modflow.trace(model, (1, 4)).mixing()
            []
            >>> [place.path for place in modflow.trace(model, (2, 4), mode="train").mixing()]
            ['1']
        """
        from modflow.editing.models import keeping_thread_state
        from modflow.positions.mixing import find_mixing

        return keeping_thread_state(
            lambda: find_mixing(self._subject("mixing"), dim, causal, input)
        )

    def receptive_fields(self, input: str | None = None) -> dict[str, ReceptiveField]:
        """Find how much of the input each module's result sees. No weights are needed.

        Args:
            input: The name of the argument to follow. The default is the first tensor.

        Returns:
            The `size` and the `stride` along each spatial or time dimension, by the id of each call
            whose result lies on the input's grid. A size is None where it is the whole input.

        Example:
            >>> import modflow
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.Conv2d(8, 8, (3, 1)))
            >>> modflow.trace(model, (1, 3, 32, 32)).receptive_fields()["1"]
            ReceptiveField(size=(7, 3), stride=(2, 2))
        """
        from modflow.editing.models import keeping_thread_state
        from modflow.positions.fields import find_fields

        return keeping_thread_state(lambda: find_fields(self._subject("receptive_fields"), input))

    def _subject(self, question: str) -> Subject:
        from modflow.positions.inputs import Subject

        self._record.require_ops(question)
        return Subject(self._facts.model, self._example, self._record, self._limits)

    def _analyse_channels(self) -> ChannelAnalysis:
        from modflow.editing.pruning.prune import analyse

        self._record.require_ops("Finding channel groups")
        return without_collections(lambda: analyse(self._facts, self._example, self._limits))

    def __repr__(self) -> str:
        return f"<Trace {self._record.name}: {len(self.graph.nodes)} nodes>"
