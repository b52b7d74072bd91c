// Layered layout of nested boxes, from top to bottom. This is a port of picture/arranging/, which
// explains the algorithm. A test requires that both give the same positions for the same gaps.
//
// Every box has a `width` and a `height`. A frame is a box with `children`, in execution order, and
// starts with the size of its title. Each frame is laid out by itself, innermost first: its children
// go into rows, each below all that feed it. An edge gets an empty slot in every row that it passes
// and bends only between rows, so it crosses no box. With a → b, b → c and a → c, the rows are [a],
// [b, slot] and [c]. A cell is a box or a slot, and its `axis` is where it lines up with other rows.

// The page's lengths, in pixels. They differ from a picture's, whose text is smaller and whose edges have labels.
const GAPS = { padding: 8, row: 18, box: 14, slot: 8, stem: 5, mostExtra: 20, widestRow: 1100, lane: 8, costOfALane: 40 };
const MOST_COLUMNS = 6;

const least = (items, of) => items.reduce((best, item) => Math.min(best, of(item)), Infinity);
const most = (items, of) => items.reduce((best, item) => Math.max(best, of(item)), -Infinity);

// Set each box's `x` and `y`, and each edge's `points`. `choose` gets the splits into one, two or more
// columns, each with a `width` and a `height`, and returns the one to use.
function arrange(root, edges, choose) {
  const frames = [];
  (function visit(box, chain) {
    Object.assign(box, { chain: [...chain, box], axis: box.width / 2, entry: box.width / 2, weight: 0.001 });
    if (!box.children) return;
    box.passages = [];
    box.children.forEach((child, order) => { child.order = order; visit(child, box.chain); });
    frames.push(box);
  })(root, []);
  edges.forEach(addPassages);
  frames.forEach(arrangeFrame);
  const entering = root.rows.map(() => new Set());  // The bundles of edges that enter each row from above.
  for (const { edge, start, end } of root.passages) {
    for (let row = start?.row + 1; row <= end?.row; row++) entering[row].add(edge.bundle);
  }
  const canWrap = !edges.some(edge => edge.loop === root);
  const columns = choose(Array.from({ length: canWrap ? MOST_COLUMNS : 1 }, (_, at) => inColumns(root, entering, at + 1)));
  columns.starts.forEach((start, column) => {
    for (const row of root.rows.slice(start, columns.starts[column + 1])) moveRow(row, ...columns.shifts[column]);
  });
  Object.assign(root, { x: 0, y: 0, width: columns.width, height: columns.height });
  for (const edge of edges) edge.points = route(edge, root, columns);
}

// Cut an edge into passages, one for each frame that it runs through: out of the frames around its
// source, across the frame that holds both ends, and into the frames around its target. `start` is
// null where it enters at the top, and `end` where it leaves at the bottom. An edge that leads
// backwards runs to the bottom of the shared frame, its `loop`, and comes round to the top.
function addPassages(edge) {
  const up = edge.source.chain, down = edge.target.chain;
  let split = 0;
  while (split < up.length - 1 && up[split] === down[split]) split++;
  edge.passages = [];
  edge.loop = up[split].order >= down[split].order ? up[split - 1] : null;
  edge.bundle = `${edge.source.key} ${edge.skip}`;  // Edges of one bundle are one line until they part.
  const pass = (frame, start, end) => {
    const passage = { edge, frame, start, end, slots: [] };
    frame.passages.push(passage);
    edge.passages.push(passage);
  };
  for (let at = up.length - 1; at > split; at--) pass(up[at - 1], up[at], null);
  pass(up[split - 1], up[split], edge.loop ? null : down[split]);
  if (edge.loop) pass(edge.loop, null, down[split]);
  for (let at = split + 1; at < down.length; at++) pass(down[at - 1], null, down[at]);
}

// Lay out a frame whose children already have their final sizes.
function arrangeFrame(frame) {
  frame.rows = assignRows(frame);
  frame.passages.forEach(reserveSlots);
  const hasLoop = frame.passages.some(passage => passage.edge.loop === frame);
  const bottom = placeRows(frame, frame.height + GAPS.padding + GAPS.stem * hasLoop);
  fitAroundRows(frame, bottom, hasLoop);
}

// Return a frame's rows. Each child goes below all children that feed it, and a child that nothing
// feeds goes just above its first reader.
function assignRows(frame) {
  for (const child of frame.children) Object.assign(child, { row: 0, above: new Set(), skips: new Set() });
  const inner = frame.passages.filter(passage => passage.start && passage.end).sort((a, b) => a.end.order - b.end.order);
  const fed = new Set(frame.passages.map(passage => passage.end)), latest = new Map();
  for (const { start, end } of inner) end.row = Math.max(end.row, start.row + 1);
  for (const { start, end } of inner) latest.set(start, Math.min(latest.get(start) ?? Infinity, end.row - 1));
  for (const [box, row] of latest) if (!fed.has(box)) box.row = row;
  const rows = [];
  let level = -1, width = 0;
  for (const child of [...frame.children].sort((a, b) => a.row - b.row)) {
    width += child.width + GAPS.box;
    if (child.row !== level || width > GAPS.widestRow) {
      [level, width] = [child.row, child.width];
      rows.push({ cells: [], slots: new Map() });
    }
    child.row = rows.length - 1;
    rows.at(-1).cells.push(child);
  }
  return rows;
}

// Give a passage a slot in each row that it crosses, and link each cell to the one above.
function reserveSlots({ edge, frame: { rows }, start, end, slots }) {
  if (start) start.weight = 1;
  if (end) end.weight = Math.max(end.weight, 0.02);
  const key = `${edge.bundle} ${edge.loop?.chain.length} ${Boolean(start)}`;
  let above = start;
  for (let row = start ? start.row + 1 : 0; row < (end ? end.row : rows.length); row++) {
    if (!rows[row].slots.has(key)) {
      const slot = { width: 0, height: 0, axis: 0, entry: 0, weight: 0.001, above: new Set(), skips: new Set(), isSkip: edge.skip, row };
      rows[row].slots.set(key, slot);
      rows[row].cells.push(slot);
    }
    const slot = rows[row].slots.get(key);
    if (above) slot.above.add(above);
    slots.push(above = slot);
  }
  if (above && end) (edge.skip ? end.skips : end.above).add(above);
}

// Stack the rows from `top` down and set each cell's `x`. Return the last row's bottom.
function placeRows(frame, top) {
  for (const row of frame.rows) {
    spread(row.cells);
    if (frame.chain.length === 1) confine(row.cells);
    // Edges that go far sideways need room, or they could not be told apart.
    const sideways = cell => most([cell, ...cell.above, ...cell.skips], other => Math.abs(cell.x + cell.axis - other.x - other.axis));
    row.top = top + Math.min(GAPS.mostExtra, most(row.cells, sideways) / 10);
    row.height = most(row.cells, cell => cell.height);
    top = row.top + row.height + GAPS.row;
  }
  return top - GAPS.row;
}

// Shift the cells inside the frame's border, and enlarge the frame to hold them. The cells move far
// enough to the right that edges from above pass beside the title.
function fitAroundRows(frame, bottom, hasLoop) {
  const { padding, stem } = GAPS, cells = frame.rows.flatMap(row => row.cells);
  Object.assign(frame, { titleWidth: frame.width, header: frame.height });
  const entering = frame.passages.filter(passage => !passage.start && passage.edge.loop !== frame);
  const entry = least(entering.map(passage => passage.slots[0] ?? passage.end), cell => cell.x + cell.entry);
  const shift = Math.max(padding - least(cells, cell => cell.x), frame.width + 2 * padding - entry);
  for (const cell of cells) Object.assign(cell, { x: cell.x + shift, y: frame.rows[cell.row].top });
  frame.width = Math.max(frame.width + 2 * padding, most(cells, cell => cell.x + cell.width) + padding * (1 + hasLoop));
  frame.height = bottom + stem + padding * (0.5 + hasLoop);
  Object.assign(frame, { axis: shift, entry: entering.length ? entry + shift : frame.width });
}

// Set the `x` of a row's cells. Each wants to stand below the cells that feed it. Neighbours that
// would overlap join into a run, which moves to the weighted mean of the places that they want.
function spread(cells) {
  for (const cell of cells) {
    const boxes = [...cell.above].filter(other => other.height && cell.height);
    const guides = boxes.length ? boxes : [...cell.above];
    cell.wanted = guides.reduce((sum, other) => sum + (other.x + other.axis), 0) / (guides.length || 1);
  }
  cells.sort((a, b) => Boolean(a.isSkip) - Boolean(b.isSkip) || a.wanted - b.wanted);
  const runs = [];  // The members of a run are cells, each with its distance from the run's `left`.
  for (const cell of cells) {
    let run = { members: [[cell, 0]], left: cell.wanted - cell.axis, width: cell.width, weight: cell.weight };
    for (let last; (last = runs.at(-1)); run = runs.pop()) {
      const areBoxes = last.members.at(-1)[0].height && run.members[0][0].height;
      const offset = last.width + (areBoxes ? GAPS.box : GAPS.slot), weight = last.weight + run.weight;
      if (last.left + offset <= run.left) break;
      last.left = (last.left * last.weight + (run.left - offset) * run.weight) / weight;
      for (const [each, place] of run.members) last.members.push([each, place + offset]);
      Object.assign(last, { width: offset + run.width, weight });
    }
    runs.push(run);
  }
  for (const { members, left } of runs) for (const [cell, place] of members) cell.x = left + place;
}

// Push a row's cells back towards x = 0 if they have drifted out of the window but would fit in it.
function confine(cells) {
  const half = 0.57 * GAPS.widestRow;
  if (cells.reduce((sum, cell) => sum + (cell.width + GAPS.slot), 0) > 2 * half) return;
  cells.reduceRight((bound, cell) => (cell.x = Math.min(cell.x, bound - cell.width)) - GAPS.slot, half);
  cells.reduce((bound, cell) => (cell.x = Math.max(cell.x, bound)) + cell.width + GAPS.slot, -half);
}

// Return a split into at most `count` columns of about equal height, cut where few edges cross. Those
// edges run up in lanes between the columns. `starts` has each column's first row.
function inColumns({ rows, height }, entering, count) {
  const starts = [0], { lane, box, stem } = GAPS;
  for (let column = 1; column < count && starts.at(-1) + 1 < rows.length; column++) {
    const cost = row => Math.abs(rows[row].top - height * column / count) + GAPS.costOfALane * entering[row].size;
    let best = starts.at(-1) + 1;
    for (let row = best; row < rows.length; row++) if (cost(row) < cost(best)) best = row;
    starts.push(best);
  }
  const lanes = starts.map(row => [...entering[row]]), top = starts.length > 1 ? (most(lanes, each => each.length) + 2) * lane : 0;
  const columns = { starts, lanes, top, shifts: [], rights: [], bottoms: [], width: 0, height: 0 };
  starts.forEach((start, column) => {
    const own = rows.slice(start, starts[column + 1]), cells = own.flatMap(row => row.cells), isLast = column + 1 === starts.length;
    const left = least(cells, cell => cell.x), down = top - own[0].top, leaving = isLast ? 0 : lanes[column + 1].length;
    columns.shifts.push([columns.width - left, down]);
    columns.rights.push(columns.width + most(cells, cell => cell.x + cell.width) - left + box);
    columns.bottoms.push(own.at(-1).top + own.at(-1).height + down + stem);
    columns.width = columns.rights.at(-1) + (isLast ? 0 : leaving * lane + box);
    columns.height = Math.max(columns.height, columns.bottoms.at(-1) + (leaving + 1) * lane);
  });
  return columns;
}

// Shift a row, and turn the positions inside its frames into positions in the whole drawing.
function moveRow(row, right, down) {
  row.top += down;
  for (const cell of row.cells) {
    cell.x += right;
    cell.y += down;
    for (const inner of cell.rows ?? []) moveRow(inner, cell.x, cell.y);
  }
}

// Return an edge's points as [x, y] pairs. Taken two at a time, they are its vertical stretches.
function route(edge, root, columns) {
  const { source, target } = edge, { stem, padding, lane } = GAPS;
  const x = source.x + source.width / 2, y = source.y + source.height, points = [[x, y], [x, y + stem]];
  let nextTop = null;  // Where the next stretch starts, if that is above its own cell.
  const goDown = (x, top, bottom) => { points.push([x, nextTop ?? top], [x, bottom]); nextTop = null; };
  const goUp = (x, bottom, top) => { points.at(-1)[1] = bottom; points.push([x, bottom], [x, top]); nextTop = top; };
  for (const { frame, start, end, slots } of edge.passages) {
    const { rows } = frame, last = points.at(-1);
    if (start) {
      last[1] = Math.max(last[1], rows[start.row].top + rows[start.row].height + stem);
    } else if (edge.loop === frame) {
      goUp(most(rows.flatMap(row => row.cells), cell => cell.x + cell.width) + padding, last[1] + padding, rows[0].top - stem);
    }
    for (const cell of end ? [...slots, end] : slots) {
      const column = frame === root ? columns.starts.indexOf(cell.row) : 0;
      if (column > 0) {
        const number = columns.lanes[column].indexOf(edge.bundle);
        goUp(columns.rights[column - 1] + number * lane, columns.bottoms[column - 1] + (number + 1) * lane, columns.top - (number + 2) * lane);
      }
      if (cell.height) nextTop ??= cell.y; else goDown(cell.x, cell.y, cell.y + rows[cell.row].height + stem);
    }
  }
  goDown(target.x + target.width / 2, target.y, target.y);
  return points;
}
