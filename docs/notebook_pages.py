"""Shows each notebook, with its stored outputs, as a page of the manual. mkdocs.yml names this file."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path

import nbformat
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in sorted(_NOTEBOOKS.glob("*.ipynb")):
        pictures: dict[str, bytes] = {}
        parts = [part for cell in nbformat.read(path, 4).cells for part in _parts(cell, path.stem, pictures)]
        parts.append(f"This page is the notebook `notebooks/{path.name}`, which you can run yourself.")
        files.append(File.generated(config, f"tutorials/{path.stem}.md", content="\n\n".join(parts)))
        for name, picture in pictures.items():
            files.append(File.generated(config, f"tutorials/{name}", content=picture))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Links are written to work in the repository, where the notebooks lie beside the manual."""
    markdown = re.sub(r"\]\(((?:\.\./)*)\.\./notebooks/(\w+)\.ipynb", r"](\1tutorials/\2.md", markdown)
    return re.sub(r"\]\((\w+)\.ipynb", r"](\1.md", markdown).replace("](../docs/", "](../")


def _parts(cell: nbformat.NotebookNode, notebook: str, pictures: dict[str, bytes]) -> Iterator[str]:
    if cell.cell_type == "markdown":
        yield cell.source
        return
    first, _, rest = cell.source.partition("\n")
    if first == "%%bash":
        yield f"```bash\n{rest}\n```"
    elif first.startswith("%%writefile "):
        yield f'```python title="{first.split()[1]}"\n{rest}\n```'
        return
    else:
        yield f"```python\n{cell.source}\n```"
    for output in cell.outputs:
        data = output.get("data", {})
        if "image/png" in data:
            name = f"{notebook}_{len(pictures) + 1}.png"
            pictures[name] = base64.b64decode(data["image/png"])
            yield f"![The plot that the code above draws]({name})"
        else:
            yield f"```text\n{(output.get('text') or data['text/plain']).strip(chr(10))}\n```"
