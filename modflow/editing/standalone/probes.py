"""Run a tail's graph from the model's inputs, to see how some of its nodes depend on their size.

One such run is a *probe*. Sizes near the traced one would not show a crop:

    y = self.blocks(x[:, -512:])    # the cut; its length is that of `x` up to 512
    return self.head(y) / x.size(1)

So each dimension is tried on `meta`, from 1 to `_FAR`. Here the lengths 6, 24, 96 and 384 are
the same at the cut and 1536 is not, so the tail will take `x`. If the model rejects a size, its
limit is found by bisection, and a real run must confirm that limit.

Sizes between those could take a branch that no probe takes. So the probes only count if the code
before the cut does not branch on a size, which `scouts.py` finds out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import combinations
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from modflow.editing.copying import ModelCopier
from modflow.editing.dry_runs import dry_run
from modflow.editing.models import slots
from modflow.editing.sparing import OutsideState
from modflow.editing.standalone.assembly import Assembly
from modflow.editing.standalone.checks import failure_of
from modflow.editing.standalone.graph import (
    PartGraph,
    is_assertion,
    origin_of,
    prerequisites,
)
from modflow.editing.standalone.kept_numbers import plain_afterwards
from modflow.editing.standalone.probe_modes import MetaRun, Path, RealRun, Stopped
from modflow.editing.standalone.recording import ON_VALUES
from modflow.editing.standalone.samples import (
    Arguments,
    Dimension,
    can_all_be_resized,
    equal_dimensions,
    other_dtypes,
)
from modflow.editing.standalone.scouts import Scout
from modflow.tracing import nested
from modflow.tracing.dependencies import upstream
from modflow.tracing.recording.call_site import warn

_HUGE = 2**16  # Below this size, a failure must be confirmed as the model's limit.
_FAR = 2**20  # Audio may be cropped beyond `_HUGE`. A failure out there is not looked into.
_JOINT_SIZES = (1024, 8192)  # at which all dimensions that can grow are tried together
_ROUND_SIZES = (1000, 1024, 4000, 4096)  # A long input may have to be a whole number of windows.
_MAX_REAL_SIZE, _MAX_REAL_INPUT = 4097, 2**22  # of a dimension, and of the elements of an input
_EXTRA_WORK = 4_000  # A run on `meta` may do this much more than twice the traced run's `work`.
_MAX_PATHS = 16  # through the branches on tensors' values, all of which are run at each size
_MAX_FIXED = 6  # dimensions that cannot grow alone; all their combinations are tried
_LEAK_WARNING = (
    "extract has run the model on the meta device at other sizes, and a cache has kept a tensor "
    "from such a run. Clear the caches that the model uses, as with cache_clear()."
)

Samples = dict[fx.Node, list[Any]]  # a node's value in each probe; a tensor has only its shape
Argument = tuple[fx.Node, fx.Node]  # an edge: a node, and a node among its arguments
Answers = dict[Path, list[Any]]  # of the scouts at one size
Run = TypeVar("Run", bound=MetaRun)


class Probes:
    """The values of some nodes of a graph, at first only for the traced arguments.

    Args:
        watched: Arguments of which a node may need only the shape, the dtype or the device.

    Attributes:
        read: Those of `watched` whose values are read at some size.
        failed: The assertions that some input has failed, where the model takes another branch.
        reached_limits: Whether every dimension could be tried as far as the model lets it go,
            without any sign of a branch on it.
    """

    def __init__(
        self,
        part: PartGraph,
        model: nn.Module,
        traced: Arguments,
        nodes: Sequence[fx.Node],
        watched: Sequence[Argument],
    ) -> None:
        self.samples: Samples = {node: [] for node in nodes}
        self.read, self.failed, self.reached_limits = set[Argument](), set[fx.Node](), False
        self._part, self._model, self._traced, self._watched = part, model, traced, watched
        self._assembly, self._outside = Assembly(part, model), OutsideState(model)
        self._traced_answers: Answers = {}
        self._device = [*nested.tensors_in(traced), torch.empty(0)][0].device
        self._real = self._runnable(self._assembly.root, self._assembly.twins)
        try:
            self._add_samples(self._real, traced, run := RealRun())
        except Exception as error:
            raise failure_of(self._real, error, "the traced input") from error
        self._max_work = 2 * run.work + _EXTRA_WORK

    def try_other_dtypes(self, *, counts_failures: bool) -> None:
        """Probe with other float dtypes. Assertions that fail go into `failed` only on request."""
        for arguments in other_dtypes(self._traced):
            self._probe(self._real, arguments, RealRun())
        if not counts_failures:
            self.failed.clear()

    def try_other_sizes(self) -> None:
        if can_all_be_resized(self._traced):
            self.reached_limits = self._try_on_meta()

    def _try_on_meta(self) -> bool:
        """Try each dimension on `meta`, and tell whether none of those runs had to be stopped."""
        root, all_nodes = self._assembly.root, self._assembly.twins
        on_meta = {id(x): torch.empty_like(x, device="meta") for _, _, x in slots(root)}
        weightless = ModelCopier(on_meta).copy(root)
        # The rest of the graph can only reject more sizes, so it is left out if it cannot run.
        last_cut = max(self._part.cuts.values())
        early = [node for node in all_nodes if is_assertion(node) and node < last_cut]
        watching = [node for node, _ in self._watched]
        for nodes in (all_nodes, upstream([*self.samples, *watching, *early], prerequisites)):
            module = self._runnable(weightless, nodes)
            with suppress(Stopped):
                self._try_dimensions(module)
                return True
        return False

    def _try_dimensions(self, module: fx.GraphModule) -> None:
        """Probe the equal dimensions together and apart, then those that may be tied, then all."""
        probe = partial(self._probe_on_meta, module)
        growing: dict[tuple[int, int], int] = {}
        self._traced_answers = {}  # The first scout expects nothing.
        is_accepted, self._traced_answers = self._scout(
            module, nested.replace(self._traced, lambda x: x.to("meta"))
        )
        if not is_accepted:
            raise Stopped

        def largest_size(dimension: Dimension) -> int:
            size = self._find_limits(dimension, partial(probe, dimension))
            if size >= 2 * dimension.size:
                growing.update(dimension.sizes)
            return size

        def can_vary(dimension: Dimension, sizes: Iterable[int]) -> bool:
            is_accepted = any(probe(dimension, size) for size in sizes if size > 1)
            if is_accepted:
                largest_size(dimension)
            return is_accepted

        fixed: list[Dimension] = []
        for group in equal_dimensions(self._traced):
            if not probe(group, group.size):
                raise Stopped
            if is_fixed := (largest := largest_size(group)) < 2 * group.size:
                fixed.append(group)
            for key in group.sizes if len(group.sizes) > 1 else ():
                probe(alone := Dimension({key: group.size}), 1)  # It may be broadcast.
                if is_fixed:  # Its size may equal that of some channels by chance.
                    can_vary(alone, (2 * group.size, group.size // 2))
                else:
                    self._probe_apart(module, alone, largest)
        if len(fixed) > _MAX_FIXED:
            raise Stopped
        # A length may be tied to the sides of a square mask, or an image to one of half its size.
        varying: list[set[Any]] = []
        for count in range(2, len(fixed) + 1):
            for groups in combinations(fixed, count):
                sizes = {key: size for each in groups for key, size in each.sizes.items()}
                scaled, shifted = Dimension(sizes), Dimension(sizes, keeps_differences=True)
                if not any(each <= sizes.keys() for each in varying) and (
                    can_vary(scaled, (2 * scaled.size, scaled.size // 2))
                    or can_vary(shifted, (scaled.size + 1, scaled.size - 1))
                ):
                    varying.append(set(sizes))
        for size in _JOINT_SIZES if len(growing) > 1 else ():
            probe(Dimension(growing), size)

    def _probe_apart(self, module: fx.GraphModule, dimension: Dimension, largest: int) -> None:
        """Let one of several equal dimensions outgrow the others, as tokens may their mask.

        Unequal dimensions may take another branch, so the scout at the next size is the baseline.
        """
        traced, self._traced_answers = self._traced_answers, {}
        nearest = dimension.size + 1
        is_accepted, answers = self._scout(module, dimension.resized(self._traced, nearest, "meta"))
        self._traced_answers = answers if is_accepted else traced
        for size in sorted({nearest, 2 * dimension.size, largest}):
            self._probe_on_meta(module, dimension, size)
        self._traced_answers = traced

    def _find_limits(self, dimension: Dimension, probe: Callable[[int], bool]) -> int:
        """Probe a dimension in both directions, and return the largest size that was accepted."""

        def limit_between(accepted: int, rejected: int) -> int:
            while abs(accepted - rejected) > 1:
                size = (accepted + rejected) // 2
                accepted, rejected = (size, rejected) if probe(size) else (accepted, size)
            self._confirm_rejection(dimension, rejected)
            return accepted

        size = dimension.size
        if size > 1 and not probe(1):
            limit_between(size, 1)
        elif size > 2:
            probe(2)  # No scout has seen the size 1.
        # Small steps let `MetaRun` see a real tensor grow before it fills the memory.
        step = 2 if len({dim for _, dim in dimension.sizes}) > 1 else 4
        while size < _FAR and probe(larger := size * (step if size <= 1024 else step * step)):
            size = larger
        for each in (max(1, dimension.size - 1), size + 1):  # Multiples may hide padding.
            probe(each)
        if size < _HUGE:
            size = limit_between(size, larger)
            any(probe(each) for each in _ROUND_SIZES if each > size)
        return size

    def _confirm_rejection(self, dimension: Dimension, size: int) -> None:
        """Raise `Stopped` unless a real run also fails at a size that has failed on `meta`."""
        tensors = nested.tensors_in(dimension.resized(self._traced, size, "meta"), objects=False)
        is_large = size > _MAX_REAL_SIZE or any(x.numel() > _MAX_REAL_INPUT for x in tensors)
        if is_large and size > 2 * dimension.size:
            raise Stopped
        if self._probe(self._real, dimension.resized(self._traced, size, None), RealRun()):
            raise Stopped

    def _probe_on_meta(self, module: fx.GraphModule, dimension: Dimension, size: int) -> bool:
        """Add the samples for a size, and tell whether the graph has accepted it."""
        arguments = dimension.resized(self._traced, size, "meta")
        # Much code has a branch for the size 1, which hides no other size.
        has_scout = size > 1
        has_run, answers = self._scout(module, arguments) if has_scout else (True, {})
        if has_scout and has_run and answers != self._traced_answers:
            raise Stopped
        new_run = partial(MetaRun, device=self._device, max_work=self._max_work)
        is_accepted, _ = self._run_on_meta(new_run, partial(self._probe, module, arguments))
        if is_accepted and not has_run:
            raise Stopped
        return is_accepted

    def _scout(self, module: fx.GraphModule, arguments: Arguments) -> tuple[bool, Answers]:
        """Return whether the graph accepts these arguments in a scout, and the scout's answers."""

        def new_scout(path: Path) -> Scout:
            return Scout(path, self._device, self._max_work, self._traced_answers.get(path, ()))

        def attempt(scout: Scout) -> bool:
            with suppress(Exception):
                _run(module, arguments, scout)
                return True
            return False

        with plain_afterwards() as still_kept:
            is_accepted, scouts = self._run_on_meta(new_scout, attempt)
        if still_kept:  # A later run might fail on such a size, which would look like a limit.
            raise Stopped
        return is_accepted, {scout.path: scout.answers for scout in scouts}

    def _run_on_meta(
        self, new_run: Callable[[Path], Run], attempt: Callable[[Run], bool]
    ) -> tuple[bool, list[Run]]:
        """Make a run for each path through the code's branches on tensors' values.

        Returns whether the graph has accepted the arguments on some path, and those runs.
        """
        paths, runs, results = [Path()], list[Run](), list[bool]()
        try:
            with suppress(Stopped):  # Its traceback would keep the run's tables alive.
                while len(results) < len(paths) <= _MAX_PATHS:
                    runs.append(run := new_run(paths[len(runs)]))
                    results.append(self._outside.restoring(partial(attempt, run)))
                    paths += run.further_paths()
        finally:
            leaked = [run.tables for run in runs if run.tables.has_leaked()]
            if leaked and not all(dry_run(self._model, lambda log: [x.repair() for x in leaked])):
                warn(_LEAK_WARNING)
        if len(results) < len(paths) or leaked:  # More probes would fill a cache with huge tables.
            raise Stopped
        return any(results), runs

    def _runnable(self, root: nn.Module, nodes: Iterable[fx.Node]) -> fx.GraphModule:
        """Return a module that runs these nodes, and returns the values of the sampled ones.

        Its first argument is the `RealRun` or `MetaRun` that is to watch the arguments.
        """
        twins, graph = self._assembly.twins, fx.Graph()
        # The submodules are in the traced mode, which the graph of the other mode would refuse.
        copies: dict[fx.Node, Any] = {
            twins[node]: mode for node, mode in self._part.modes.items() if node in twins
        }
        kept = upstream([twins[node] for node in nodes], lambda node: node.all_input_nodes)
        run = graph.placeholder("_probe")
        for node in self._assembly.graph.nodes:
            is_run = node.op == "placeholder" or (node in kept and node.op != "output")
            if is_run and node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].target = _length if node.target is len else node.target
        for number, pair in enumerate(self._watched):
            node, argument = (copies[twins[each]] for each in pair)
            with graph.inserting_before(node):
                watched = graph.call_method("watch", (run, argument, number))
            node.replace_input_with(argument, watched)
        early = [*self._part.cuts.values(), *(argument for _, argument in self._watched)]
        made = (copies[twins[node]] for node in early)
        with graph.inserting_after(max(node for node in made if isinstance(node, fx.Node))):
            graph.call_method("pass_the_cut", (run,))
        graph.output([copies[twins[node]] for node in self.samples])
        return fx.GraphModule(root, graph)

    def _probe(self, module: Any, arguments: Arguments, run: RealRun) -> bool:
        """Add the samples for these arguments, and tell whether the graph has accepted them."""
        try:
            self._add_samples(module, arguments, run)
        except Exception as error:
            # Assertions on one line have one message, and then all count as failed.
            for node in filter(is_assertion, self._assembly.twins):
                is_a_branch = not origin_of(node).is_check and ON_VALUES not in str(error)
                if is_a_branch and node.args[1] == str(error):
                    self.failed.add(node)
            return False
        return True

    def _add_samples(self, module: Any, arguments: Arguments, run: RealRun) -> None:
        values = _run(module, arguments, run)
        self.read.update(self._watched[number] for number in run.read)
        values = nested.replace(list(values), run.without_values)
        for samples, value in zip(self.samples.values(), values, strict=True):
            samples.append(value)


def _run(module: Any, arguments: Arguments, run: RealRun) -> Any:
    """Call a module from `Probes._runnable` on copies of the arguments, and undo its effects."""
    names = [node.target for node in module.graph.nodes if node.op == "placeholder"][1:]
    given = nested.replace([arguments[name] for name in names], Tensor.clone)
    return dry_run(module, lambda log: run(type(module).forward, module, run, *given))


def _length(value: Any) -> Any:
    """Return `len(value)`, in a way that a scout can follow for a tensor."""
    return value.size(0) if isinstance(value, Tensor) else len(value)
