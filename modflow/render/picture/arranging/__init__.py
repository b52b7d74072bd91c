"""Layered layout of nested boxes, from top to bottom. `page/arrange.js` has the same algorithm.

A tile is a box for one node, and a frame is a box around others. Each frame is laid out by itself,
innermost first, and is then one box within its parent. A frame's children go into rows, each child
below all that feed it. An edge that passes a row gets an empty slot in that row, and bends only
between rows, so it crosses no box. With the edges a → b, b → c and a → c:

    row 0    a
             ├────╮
    row 1    b   slot
             ├────╯
    row 2    c

The steps, in order:

1. `frames.arrange` sizes every frame and places its children, with the help of `rows.py`.
2. `columns.Columns` splits the outermost rows into columns, so that a long model fits a page.
3. `routing.route` turns each edge into points.

All lengths are in points. x grows to the right and y downwards.
"""
