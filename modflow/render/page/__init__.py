"""The graph as one interactive HTML file.

`document.py` writes the file. In the browser, `boxes.js` decides what is shown, `arrange.js`
positions it, `drawing.js` draws it, `panel.js` fills the side panel, `camera.js` pans and zooms,
and `page.js` ties them to the reader's actions.
"""
