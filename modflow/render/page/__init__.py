"""The graph as one interactive HTML file.

`document.py` writes the file. In the browser, `boxes.js` decides what is shown, `arrange.js`
positions it, and `drawing.js` draws it. `panel.js` fills the side panel, `search.js` finds names,
`camera.js` pans and zooms, `saving.js` makes an SVG file, and `address.js` keeps the state in the
URL. `page.js` ties them to the reader's actions.
"""
