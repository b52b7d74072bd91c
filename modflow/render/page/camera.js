// Panning and zooming. A point of the drawing at x appears on the canvas at camera.x + x * camera.zoom.

const camera = { x: 0, y: 0, zoom: 1 };
const LEGIBLE = 11.05 / 13;  // The zoom at which names are 11 pixels high.
const MARGIN = 8;  // The least space around a fitted drawing.

// Firefox gives an SVG element no `clientWidth`.
const viewport = () => canvas.getBoundingClientRect();
const zoomFor = (width, height) => Math.min((viewport().width - MARGIN) / width, (viewport().height - 2 * MARGIN) / height);

function move(dx, dy) {
  camera.x += dx;
  camera.y += dy;
  world.setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.zoom})`);
}

// Zoom by a factor, and keep the canvas's point (x, y) where it is.
function zoom(factor, x = viewport().width / 2, y = viewport().height / 2) {
  const applied = Math.min(4, Math.max(0.005, camera.zoom * factor)) / camera.zoom;
  camera.zoom *= applied;
  move((camera.x - x) * (applied - 1), (camera.y - y) * (applied - 1));
}

// Show a drawing of this size whole and centred, but zoom out no further than `smallest`.
function fit({ width, height }, smallest = 0) {
  camera.zoom = Math.min(1.25, Math.max(smallest, zoomFor(width, height)));
  camera.x = (viewport().width - width * camera.zoom) / 2;
  camera.y = Math.max(MARGIN, (viewport().height - height * camera.zoom) / 2);
  move(0, 0);
}

// Return whether a tile or a frame's title is wholly visible, and the move that would bring it into view.
function visibilityOf(box, room = viewport()) {
  const x = camera.x + box.x * camera.zoom, y = camera.y + box.y * camera.zoom;
  const width = (box.titleWidth ?? box.width) * camera.zoom, height = (box.header ?? box.height) * camera.zoom;
  const isVisible = x >= 0 && y >= 0 && x + width <= room.width && y + height <= room.height;
  return { isVisible, dx: room.width / 2 - x - width / 2, dy: room.height / 3 - y };
}

// Pan to a box if it is not visible. Without a box, pan to the nearest tile if no tile is visible.
function keepInSight(view, box) {
  const places = (box ? [box] : view.tiles).map(each => visibilityOf(each));
  if (!places.length || places.some(place => place.isVisible)) return;
  const { dx, dy } = places.reduce((a, b) => (Math.hypot(b.dx, b.dy) < Math.hypot(a.dx, a.dy) ? b : a));
  move(dx, dy);
}

// Pan as little as it takes to show a box. Of a box that is larger than the window, show the top left.
function panToShow(box) {
  function shift(start, size, room) {
    const toShowStart = MARGIN - start, toShowEnd = room - MARGIN - start - size * camera.zoom;
    return Math.max(toShowStart, Math.min(0, toShowEnd));
  }
  move(shift(camera.x + box.x * camera.zoom, box.width, viewport().width), shift(camera.y + box.y * camera.zoom, box.height, viewport().height));
}

// Return the point of the drawing that is in the middle of the window.
const middle = () => ({ x: (viewport().width / 2 - camera.x) / camera.zoom, y: (viewport().height / 2 - camera.y) / camera.zoom });

function tileInMiddle(view) {
  const { x, y } = middle(), distance = tile => Math.hypot(tile.x + tile.width / 2 - x, tile.y + tile.height / 2 - y);
  return view.tiles.reduce((a, b) => (distance(b) < distance(a) ? b : a));
}

// Return the reader's place: a node, and the offset of the window's middle from that node's tile. Unlike
// the camera's position, a place still means the same in another arrangement or another window.
function placeInMiddle(view) {
  const tile = tileInMiddle(view), { x, y } = middle();
  return { node: startOf(tile.item), x: x - tile.x, y: y - tile.y };
}

function goTo(view, place) {
  const tile = view.standIn[place.node], { x, y } = middle();
  move((x - tile.x - place.x) * camera.zoom, (y - tile.y - place.y) * camera.zoom);
  keepInSight(view);
}

// Pan on a drag or the wheel, and zoom on a pinch or Ctrl+wheel. The end of a drag is not a click.
function listenToPointers(onMoved) {
  const pointers = new Map();
  let dragged = 0;
  canvas.addEventListener("pointerdown", event => { pointers.set(event.pointerId, event); dragged = 0; });
  for (const name of ["pointerup", "pointercancel"]) addEventListener(name, event => pointers.delete(event.pointerId));
  canvas.addEventListener("pointermove", event => {
    const before = pointers.get(event.pointerId);
    if (!before) return;
    pointers.set(event.pointerId, event);
    const dx = event.clientX - before.clientX, dy = event.clientY - before.clientY;
    const other = [...pointers.values()].find(each => each !== event);
    dragged += Math.abs(dx) + Math.abs(dy);
    onMoved();
    if (!other) return move(dx, dy);
    const apart = from => Math.hypot(from.clientX - other.clientX, from.clientY - other.clientY) || 1;
    zoom(apart(event) / apart(before), other.clientX - viewport().left, other.clientY - viewport().top);
  });
  canvas.addEventListener("click", event => { if (dragged > 4) event.stopPropagation(); }, true);
  canvas.addEventListener("wheel", event => {
    event.preventDefault();
    onMoved();
    if (!event.ctrlKey && !event.metaKey) move(-event.deltaX, -event.deltaY);
    else zoom(Math.exp(-event.deltaY / 300), event.clientX - viewport().left, event.clientY - viewport().top);
  }, { passive: false });
}
