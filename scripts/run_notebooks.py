"""Runs notebooks, and saves them with their outputs: `python -m scripts.run_notebooks FILE...`."""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat


def run(path: Path) -> None:
    """It leaves out standard error and progress bars, which hold this machine's paths."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        # A notebook that needs the source finds it one folder up, and leaves its files in `here`.
        for name in ("jaxdecode", "benchmarks"):
            Path(folder, name).symlink_to(Path(name).absolute())
        (here := Path(folder, "notebooks")).mkdir()
        nbclient.execute(notebook, cwd=here, record_timing=False, store_widget_state=False)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [
            output
            for output in cell.outputs
            if output.get("name") != "stderr"
            and not any("widget" in kind for kind in output.get("data", {}))
        ]
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run(Path(name))
