"""Draw the zoo and measure each picture: python -m benchmarks.pictures [GLOB ...]

It reads the SVG files alone. Exits with 1 if one is illegible, if a line crosses a box or text, or
if a model's text tree is wider than 110 columns.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

import modflow
from benchmarks import catalog
from benchmarks.isolation import over_zoo

PAGE = 510, 757  # A4 within margins of 15 mm, in points
SVG = "{http://www.w3.org/2000/svg}"


def points_in(text):
    return np.array(re.findall(r"(-?[\d.]+),(-?[\d.]+)", text), dtype=float)


def along(path):
    """Points on a path of cubic pieces, at most about two points apart."""
    controls, found = points_in(path.get("d")), []
    for start in range(0, len(controls) - 3, 3):
        a, b, c, d = controls[start : start + 4]
        t = np.linspace(0, 1, 2 + int(np.abs(d - a).sum()))[:, None]
        found.append((1 - t) ** 3 * a + 3 * t * (1 - t) * ((1 - t) * b + t * c) + t**3 * d)
    return np.concatenate(found)


def text_box(text):
    """As Helvetica sets it, at half a size for each letter."""
    x, y, size = (float(text.get(name)) for name in ("x", "y", "font-size"))
    width = 0.5 * size * len(text.text)
    left = x - width / 2 if text.get("text-anchor") == "middle" else x
    return np.array([[left, y - 0.7 * size], [left + width, y]])


def measure(path):
    """The size of the names on A4, the share of its width that is used, and what lines cross."""
    root = ElementTree.parse(path).getroot()
    width, height = (float(root.get(name).removesuffix("pt")) for name in ("width", "height"))
    scale = min(PAGE[0] / width, PAGE[1] / height)
    groups = list(root.iter(f"{SVG}g"))
    tiles = [group for group in groups if group.get("class") == "node tile"]
    boxes = [(text.text, text_box(text)) for text in root.iter(f"{SVG}text")]
    for tile in tiles:
        outline = points_in(tile.find(f"{SVG}path").get("d"))
        boxes.append((tile.findtext(f"{SVG}text"), [outline.min(0) + 1, outline.max(0) - 1]))
    lines = [along(group.find(f"{SVG}path")) for group in groups if group.get("class") == "edge"]
    points = np.concatenate(lines)
    crossed = [
        name for name, (low, high) in boxes if ((low < points) & (points < high)).all(1).any()
    ]
    size = min(float(tile.find(f"{SVG}text").get("font-size")) for tile in tiles)
    return {
        "names": size * scale,
        "width": width * scale / PAGE[0],
        "boxes": len(tiles),
        "crossed": crossed,
    }


def check(name):
    model, args, kwargs = catalog.build(name)
    graph = modflow.layer_graph(model, input_data=args, input_kwargs=kwargs)
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        graph.save(path := Path(folder) / "net.svg")
        found = {"seconds": time.process_time() - start, **measure(path)}
    return {**found, "tree": max(map(len, graph.to_text(style="tree").splitlines()))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'timm:*'")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    names, measured, faults = catalog.matching(options.globs), [], 0
    for name, found in over_zoo(check, names, options.jobs, batch=60):
        if isinstance(found, str) or found["names"] < 6 or found["crossed"] or found["tree"] > 110:
            print(f"{name}: {found}", flush=True)
            faults += 1
        measured += [] if isinstance(found, str) else [found]
    print(f"{len(names) - faults} of {len(names)} are legible, uncrossed, and have a narrow tree")
    for key in ("names", "width", "boxes", "seconds", "tree"):
        values = [found[key] for found in measured]
        print(
            f"{key}: {min(values):.2f} to {max(values):.2f}, median {statistics.median(values):.2f}"
        )
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
