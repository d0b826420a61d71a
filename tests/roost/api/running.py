"""Running the notebooks. `python -m tests.roost.api.running [FILE...]` saves fresh outputs."""

import os
import sys

import nbformat
from nbclient import NotebookClient

from tests import ROOT
from tests.support.models import HOME
from tests.support.running import free_port

FOLDER = ROOT / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def executed(path, then="", **variables):
    """`then` is code for one more cell. By default ROOST_URL names a closed port, so that nobody's
    own Roost is found."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells += [nbformat.v4.new_code_cell(then)] * bool(then)
    env = {**os.environ, "ROOST_HOME": str(HOME), "ROOST_URL": f"127.0.0.1:{free_port()}"}
    client = NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": FOLDER}})
    return client.execute(env=env | variables)


if __name__ == "__main__":
    for file in sys.argv[1:] or NOTEBOOKS:
        nbformat.write(executed(file), file)
