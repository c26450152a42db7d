import ast
import sysconfig
from pathlib import Path

from pmh_tasks.poj104.data import ProgramData
from pmh_tasks.poj104.files import Sources
from pmh_tasks.poj104.identifiers import parsed

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml")
_LENGTHS = range(80, 500)


class StandardLibraryData(ProgramData):
    """Functions from eight packages of Python's own library, to be classified by package. It needs no download.

    It takes the short functions that have something to rename, without their comments and docstrings. It takes the
    arguments of ``ProgramData``, but does not read ``root``.
    """

    def read(self) -> Sources:
        library = Path(sysconfig.get_path("stdlib"))
        return {
            package: [(text, "python") for path in _modules(library / package) for text in _functions(path)]
            for package in PACKAGES
        }


def _modules(package: Path) -> list[Path]:
    return sorted(path for path in package.rglob("*.py") if "test" not in path.relative_to(package).parts)


def _functions(path: Path) -> list[str]:
    """Without those inside other functions, which would be there twice."""
    top = ast.parse(path.read_bytes()).body
    nodes = [inner for node in top for inner in (node.body if isinstance(node, ast.ClassDef) else [node])]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    for function in functions:
        if ast.get_docstring(function) is not None:
            function.body = function.body[1:] or [ast.Pass()]
    return [text for text in map(ast.unparse, functions) if len(text) in _LENGTHS and parsed(text, 0, "python").spans]
