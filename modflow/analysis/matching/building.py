"""Make the `Wiring` of a record.

The operations are visited in order. An op that uses a weight becomes a node, or completes the node
just before it, as the bias does in `x @ w + b`. Every other op passes on the flow of its operands.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from modflow.analysis.matching import moves, routes
from modflow.analysis.matching.fused import Splitter
from modflow.analysis.matching.moves import Labels
from modflow.analysis.matching.operands import (
    operand_of,
    shape_of,
    squeezed,
)
from modflow.analysis.matching.uses import SCALE_ROLES, Matrix, Use, use_in
from modflow.analysis.matching.weights import Held
from modflow.analysis.matching.wiring import Detail, Flow, Node, Slot, Wiring
from modflow.record import Operation, Record, Result


def wiring_of_ops(record: Record) -> Wiring:
    """Return the wiring of a record that has ops and shapes."""
    builder = _Builder(record)
    for at, row in enumerate(record.operations or ()):
        builder.visit(at, row)
    return builder.wiring


class _Builder:
    def __init__(self, record: Record) -> None:
        self.wiring, self._record, self._splitter = Wiring(record), record, Splitter(record)
        self._weights, self._nodes = self.wiring.weights, self.wiring.nodes
        self._flows: dict[int, Flow] = {}  # by operation; constants and prepared values have none
        self._tables: dict[Held, int] = {}
        self._prepared_flows: dict[int, Flow] = {}
        # For each op that only reshapes or slices the result of some nodes: those nodes.
        self._result_of: dict[int, list[int]] = {}
        self._other_pieces: dict[Result, set[int]] = {}  # those that a slice does not hold
        self._step_with: dict[
            int, int
        ] = {}  # a step for each parameter that is used outside a call
        for at, step in enumerate(record.steps):
            for weight in step.weights if step.kind != "op" else ():
                if weight not in self._step_with or not step.inputs:
                    self._step_with[weight] = at

    def visit(self, at: int, row: Operation) -> None:
        """Take in the next operation."""
        has_data = any(source in self._flows for source, _ in row.reads)
        has_weights = any(source in self._weights.prepared for source, _ in row.reads)
        if row.kind in ("input", "output"):
            node = Node(row.kind, row.kind, at, steps=[] if row.step is None else [row.step])
            self._flows[at] = {self.wiring.add(node, self._through(row, at)): ()}
        elif has_weights and row.name == "multi_head_attention_forward":
            self._add_attention(at, row)
        elif has_weights and (use := use_in(row, self._weights, has_data)):
            if not self._completes_nodes(at, use):
                self._add_use(at, use)
        elif has_data:
            self._flows[at] = self._through(row, at)
            if moves.is_move(row) and row.reads[0][0] in self._result_of:
                self._result_of[at] = self._result_of[row.reads[0][0]]
        else:
            self._weights.visit(at)

    def _through(self, row: Operation, user: int) -> Flow:
        return routes.through(row, {x: self._flow_of(x, user) for x in row.reads}, self.wiring)

    def _flow_of(self, value: Result | None, user: int) -> Flow:
        """Return the flow of a value that the op in row `user` takes as data.

        The weights in a prepared value become tables.
        """
        if value is None:
            return {}
        at = value[0]
        if at not in self._weights.prepared:
            flow, absent = self._flows.get(at, {}), self._other_pieces.get(value)
            return {k: v for k, v in flow.items() if k not in absent} if absent else flow
        row = self._weights.rows[at]
        if row.held is not None:
            if (held := Held(row.kind, row.held)) not in self._tables:
                table = self._node(user, Use("table", {"weight": value}))
                self._tables[held] = self.wiring.add(replace(table, row=at), {})
            return {self._tables[held]: ()}
        if at not in self._prepared_flows:
            self._prepared_flows[at] = self._through(row, user)
        return self._prepared_flows[at]

    def _add_use(self, at: int, use: Use) -> None:
        """Add a node for a use of weights, or one for each piece of a fused projection."""
        row, node = self._weights.rows[at], self._node(at, use)
        reads = (use.data, *use.others, *row.writers)
        flow = self.wiring.merge([self._flow_of(read, at) for read in reads])
        if use.kind == "table":
            ids = {
                source: route
                for source, route in flow.items()
                if self._nodes[source].is_input_or_output
            }
            self._flows[at] = flow | {self.wiring.add(node, ids): ()}
            return
        pieces = self._splitter.pieces(at, use.channel_dims) if use.matrix else None
        nodes = [node]
        if pieces:
            nodes = [replace(_piece(node, rows), channels=rows) for rows in pieces.rows]
        added = self._result_of[at] = [self.wiring.add(each, flow) for each in nodes]
        self._flows[at] = dict.fromkeys(added, ())
        for result, present in pieces.found_in.items() if pieces else ():
            self._other_pieces[result] = {
                x for place, x in enumerate(added) if place not in present
            }

    def _completes_nodes(self, at: int, use: Use) -> bool:
        """Add a bias or a later part of a norm to the node just before it, if there is one."""
        row = self._weights.rows[at]
        if use.kind != "scale" or row.name not in ("add", "mul", "div") or use.data is None:
            return False
        flow = self._flow_of(use.data, at)
        nodes = [self._nodes[x] for x in self._result_of.get(use.data[0], ()) if x in flow]
        if not nodes or nodes[0].kind not in ("map", "scale"):
            return False
        known = {held for slot in nodes[0].slots.values() for held in slot.tensors}
        slots = self._slots(use, known)
        # The roles must come in a norm's order. A frozen batch norm adds its mean with its bias.
        is_computed = any(slot.is_computed for slot in slots.values())
        rank = min(map(_rank, use.roles if is_computed else slots), default=0)
        size = math.prod(shape_of(self._record, next(iter(use.roles.values()))))
        is_next = max(map(_rank, nodes[0].slots)) < rank and slots.keys().isdisjoint(nodes[0].slots)
        if not slots or not is_next or size != sum(node.width for node in nodes):
            return False
        for node in nodes:
            rows = node.channels if len(nodes) > 1 else None
            node.slots |= {role: replace(slot, rows=rows) for role, slot in slots.items()}
            node.steps = sorted({*node.steps, *self._steps(at, slots)})
            node.row, node.channel_dims, node.channels = at, use.channel_dims, rows
            if "var" in node.slots:  # What a frozen batch norm computes first is part of the norm.
                node.slots = {k: replace(v, arithmetic=()) for k, v in node.slots.items()}
        self._flows[at], self._result_of[at] = flow, self._result_of[use.data[0]]
        return True

    def _add_attention(self, at: int, row: Operation) -> None:
        """Add the four projections inside the op of `nn.MultiheadAttention`."""

        def projection(data: Result | None, weight: str, bias: str) -> Node:
            given = {"weight": operand_of(row, weight), "bias": operand_of(row, bias)}
            shape = shape_of(self._record, given["weight"] or (at, 0))
            roles = {k: v for k, v in given.items() if v and v[0] in self._weights.prepared}
            return self._node(
                at, Use("map", roles, data, (-1,), Matrix((0, 1), shape[0], shape[1]))
            )

        parts = [self._flow_of(operand_of(row, x), at) for x in ("attn_mask", "key_padding_mask")]
        width = shape_of(self._record, (at, 0))[-1]
        for place, role in enumerate(routes.ATTENTION_ROLES):
            data, rows = operand_of(row, role), np.arange(place * width, (place + 1) * width)
            if not (row.arguments or {}).get("use_separate_proj_weight"):
                node = _piece(projection(data, "in_proj_weight", "in_proj_bias"), rows)
            else:
                node = projection(data, f"{role[0]}_proj_weight", "in_proj_bias")
                if "bias" in node.slots:
                    node.slots["bias"].rows = rows
            added = self.wiring.add(replace(node, projection=role), self._flow_of(data, at))
            flow = {added: ()} | self._flow_of(operand_of(row, f"bias_{role[0]}"), at)
            parts.append(routes.marked(flow, (Detail.ROLE, role)))
        node = projection(None, "out_proj_weight", "out_proj_bias")
        self._flows[at] = {self.wiring.add(node, self.wiring.merge(parts)): ()}

    def _node(self, at: int, use: Use) -> Node:
        slots = self._slots(use, set())
        shapes = [shape_of(self._record, value) for value in use.roles.values()]
        key: Hashable
        if use.matrix:
            key = use.kind, use.matrix.outputs, use.matrix.inputs
        elif use.kind == "scale":
            key = use.kind, math.prod(shapes[0])
        elif use.kind == "table":
            key = use.kind, *sorted(squeezed(shapes[0]))
        else:
            key = use.kind, *max(shapes, key=math.prod)
        steps = self._steps(at, slots)
        return Node(use.kind, key, at, slots, steps, use.data, use.matrix, use.channel_dims)

    def _slots(self, use: Use, known: set[Held]) -> dict[str, Slot]:
        """Return the slots of a use, without the tensors in `known`.

        Where several weights are mixed first, as by weight norm, each gets a slot of its own.
        """
        slots = {}
        for role, value in use.roles.items():
            origins = self._weights.prepared[value[0]]
            if self._weights.has_layout(value):
                arithmetic = tuple(dict.fromkeys(x for o in origins.values() for x in o.arithmetic))
                is_variance = use.kind == "scale" and _has_root(arithmetic) and role == "weight"
                arithmetic += ("reciprocal",) * (use.divides and not is_variance)
                slots["var" if is_variance else role] = Slot(value, (*origins,), None, arithmetic)
                continue
            counts: Counter[str] = Counter()
            for held, origin in origins.items():
                name = f"{role} through {', '.join(origin.arithmetic)}"
                if use.kind == "scale":  # as in `x * (w * var.rsqrt()) + (b - mean * scale)`
                    name = "mean" if "neg" in origin.arithmetic and role == "bias" else role
                    name = "var" if _has_root(origin.arithmetic) else name
                if held not in known:
                    counts[name] += 1
                    name += f" ({counts[name]})" * (counts[name] > 1)
                    slots[name] = Slot((origin.row, 0), (held,), None, origin.arithmetic, True)
        return slots

    def _steps(self, at: int, slots: dict[str, Slot]) -> list[int]:
        """Return the layers and loose parameters that the weights of an op belong to."""
        steps, found = self._record.steps, set()
        own = self._weights.rows[at].step
        for slot in slots.values():
            for held, origin in self._weights.prepared[slot.value[0]].items():
                outer = self._step_with.get(held.row) if held.kind == "weight" else None
                first = outer if outer is not None and steps[outer].kind == "parameter" else None
                # A loose parameter comes first, then the op's layer, then one that holds the
                # weight.
                candidates = (first, own, outer, self._weights.rows[origin.row].step)
                found |= {*[x for x in candidates if x is not None and steps[x].kind != "op"][:1]}
        return sorted(found)


def _piece(node: Node, rows: Labels) -> Node:
    """Return the node for some rows of a map."""
    assert node.matrix
    slots = {role: replace(slot, rows=rows) for role, slot in node.slots.items()}
    return replace(node, key=(node.kind, len(rows), node.matrix.inputs), slots=slots)


def _rank(role: str) -> int:
    return SCALE_ROLES.index(role.split()[0])


def _has_root(arithmetic: tuple[str, ...]) -> bool:
    return "sqrt" in arithmetic or "rsqrt" in arithmetic
