// Panning and zooming.

const camera = { x: 0, y: 0, zoom: 1 };
const LEGIBLE = 11.05 / 13;  // the zoom at which names have 11 pixels

// Firefox gives an SVG element no `clientWidth`.
const sight = () => canvas.getBoundingClientRect();
const zoomFor = (width, height) => Math.min(sight().width / width, (sight().height - 8) / height);

function move(dx, dy) {
  camera.x += dx;
  camera.y += dy;
  world.setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.zoom})`);
}

function zoom(factor, x = sight().width / 2, y = sight().height / 2) {
  const applied = Math.min(4, Math.max(0.005, camera.zoom * factor)) / camera.zoom;
  camera.zoom *= applied;
  move((camera.x - x) * (applied - 1), (camera.y - y) * (applied - 1));
}

function fit({ width, height }, smallest = 0) {
  camera.zoom = Math.min(1.25, Math.max(smallest, zoomFor(width, height)));
  camera.x = (sight().width - width * camera.zoom) / 2;
  camera.y = Math.max(4, (sight().height - height * camera.zoom) / 2);
  move(0, 0);
}

// Of a frame, that is its title.
function inSight(box) {
  const x = camera.x + box.x * camera.zoom, y = camera.y + box.y * camera.zoom;
  const width = (box.titleWidth ?? box.width) * camera.zoom, height = (box.header ?? box.height) * camera.zoom;
  const is = x >= 0 && y >= 0 && x + width <= sight().width && y + height <= sight().height;
  return { is, dx: sight().width / 2 - x - width / 2, dy: sight().height / 3 - y };
}

// Without a box to keep, the nearest tile is brought in if none is in sight.
function keepInSight(view, box) {
  const places = (box ? [box] : view.tiles).map(inSight);
  if (!places.length || places.some(place => place.is)) return;
  const { dx, dy } = places.reduce((a, b) => (Math.hypot(b.dx, b.dy) < Math.hypot(a.dx, a.dy) ? b : a));
  move(dx, dy);
}

function listenToPointers() {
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
    if (!other) return move(dx, dy);
    const apart = from => Math.hypot(from.clientX - other.clientX, from.clientY - other.clientY) || 1;
    zoom(apart(event) / apart(before), other.clientX - sight().left, other.clientY - sight().top);
  });
  canvas.addEventListener("click", event => { if (dragged > 4) event.stopPropagation(); }, true);
  canvas.addEventListener("wheel", event => {
    event.preventDefault();
    if (!event.ctrlKey && !event.metaKey) move(-event.deltaX, -event.deltaY);
    else zoom(Math.exp(-event.deltaY / 300), event.clientX - sight().left, event.clientY - sight().top);
  }, { passive: false });
}
