"""Runs notebooks in an empty folder, and stores their outputs in them. Progress messages are left out."""

import argparse
import re
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def run(path: Path, data: Path) -> None:
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data").symlink_to(data.resolve())
        resources = {"metadata": {"path": folder}}
        NotebookClient(notebook, resources=resources, record_timing=False, coalesce_streams=True).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in map(_tidied, cell.outputs) if output is not None]
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    nbformat.write(notebook, path)


def _tidied(output: nbformat.NotebookNode) -> nbformat.NotebookNode | None:
    """Of the log, only what the callback has found is kept. The rest names the paths and devices of one machine."""
    if output.get("name") == "stderr":
        lines = dict.fromkeys(line for line in output.text.splitlines(keepends=True) if line.startswith("PMH"))
        return nbformat.v4.new_output("stream", text="".join(lines)) if lines else None
    if "text" in output:
        output.text = _plain(output.text)
        return output
    if "image/png" in output.data:
        output.data = {"image/png": output.data["image/png"], "text/plain": "A plot"}
        return output
    is_widget = "application/vnd.jupyter.widget-view+json" in output.data
    output.data = {"text/plain": _plain(output.data["text/plain"])}
    return None if is_widget or not output.data["text/plain"].strip() else output


def _plain(text: str) -> str:
    """Without a terminal's colours and progress bars."""
    lines = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", text).splitlines()
    return "".join(f"{line.rstrip()}\n" for line in lines if "━━━" not in line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python docs/run_notebooks.py", description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder with PACS, SST-2 and tablets")
    arguments = parser.parse_args()
    for each in arguments.notebooks:
        run(each, arguments.data)
