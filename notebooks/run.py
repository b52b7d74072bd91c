"""Run the notebooks and store their results in them: python notebooks/run.py [NOTEBOOK ...]"""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def run(path):
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=1800, record_timing=False).execute()
    for cell in notebook.cells:  # what libraries print there has paths and progress bars
        if "outputs" in cell:
            cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
    notebook.metadata.pop("widgets", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for path in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        run(path)
