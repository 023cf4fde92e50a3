"""Runs every notebook, and checks that it matches its script and was committed with outputs.

With `--write`, it saves the notebooks instead of checking them.
"""

import sys
from pathlib import Path

import jupytext
import nbclient
import nbformat

FOLDER = Path(__file__).parent.parent / "notebooks"
METADATA = {
    "jupytext": {"formats": "ipynb,py:percent", "notebook_metadata_filter": "-all"},
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
}

for script in sorted(FOLDER.glob("*.py")):
    notebook, saved = jupytext.read(script), script.with_suffix(".ipynb")
    nbclient.NotebookClient(
        notebook,
        kernel_name="python3",
        record_timing=False,
        resources={"metadata": {"path": FOLDER}},
    ).execute()
    print(f"{script.stem}: {notebook.cells[-1].outputs[-1].text.splitlines()[-1]}", flush=True)
    if "--write" in sys.argv:
        notebook.metadata = nbformat.from_dict(METADATA)
        nbformat.write(notebook, saved)
        continue
    cells = nbformat.read(saved, 4).cells
    if [c.source for c in cells] != [c.source for c in notebook.cells] or not cells[-1].outputs:
        sys.exit(f"{saved.name} is out of date. Run: python .ci/run_notebooks.py --write")
