"""Readies the docstrings for the API reference. mkdocs.yml names this file."""

import re

import griffe

_DOCTEST = re.compile(r"^( *)>>> .*(?:\n\1.+)*", re.MULTILINE)


class ForMarkdown(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring is not None:  # Markdown would take a doctest's prompt for a quotation
            obj.docstring.value = _DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        func.parameters = griffe.Parameters(*(given for given in func.parameters if not given.name.startswith("_")))
