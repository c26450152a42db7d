"""Every public name explains itself: its arguments, its result, its errors and an example."""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import docstring_parser
import pytest
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torchmetrics import Metric

from tests.test_public_names import public_objects

ROOT = Path(__file__).parents[1]
#: Lightning calls these, and documents them.
HOOKS = {name for base in (Callback, LightningDataModule, LightningModule) for name in dir(base)} - {"forward"}
#: A user is handed these by a function that has the example, and never makes one.
RESULTS = {"Check", "Damage", "Measurement", "Predictor", "Run", "Spectrum", "StudyResult", "Trial", "Verdict"}
POINTS_ELSEWHERE = re.compile(r"\b(As (for|in) ``|[Ll]ikewise\b)")
FEWEST_WORDS = 4


def is_ours(kind):
    return kind.__module__.startswith("pmh_")


def exported():
    common = importlib.import_module("pmh_tasks.common")
    things = [*public_objects(), *(getattr(common, name) for name in common.__all__)]
    return list(dict.fromkeys(thing for thing in things if callable(thing)))


def public_members(kind):
    """Each method and property that this package gives the class, with its own docstring or the one it inherits."""
    bases = [base for base in kind.__mro__ if is_ours(base)]
    hooks = HOOKS if issubclass(kind, Callback | LightningDataModule | LightningModule) else set()
    hooks = hooks.union(*(vars(base) for base in kind.__mro__ if base.__name__ == "TrainerCallback"))  # Hugging Face's
    for name in dict.fromkeys(name for base in bases for name in vars(base) if name[0] != "_" and name not in hooks):
        versions = [vars(base)[name] for base in bases if name in vars(base)]
        own, *_ = functions = [getattr(v, "fget", getattr(v, "__func__", v)) for v in versions]
        if inspect.isfunction(own) and is_ours(own):
            text = next((function.__doc__ for function in functions if function.__doc__), None)
            yield name, None if isinstance(versions[0], property) else own, text


def named_in_configs():
    """The tasks' classes and functions, whose docstrings are the command line's help."""
    texts = (path.read_text(encoding="utf-8") for path in ROOT.glob("configs/**/*.yaml"))
    paths = sorted({path for text in texts for path in re.findall(r"class_path: (pmh_tasks\.[\w.]+)", text)})
    return [path.rpartition(".")[::2] for path in paths]


def arguments_of(function):
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


def raises_errors(function):
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    calls = (getattr(node.func, "id", "") for node in ast.walk(tree) if isinstance(node, ast.Call))
    return any(isinstance(node, ast.Raise) for node in ast.walk(tree)) or any(c.startswith("require_") for c in calls)


def faults(text, arguments=(), *, returns=False, raises=False, example=False):
    """What the docstring ``text`` lacks."""
    if not text:
        return ["a docstring"]
    parsed = docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)
    described = {entry.arg_name.lstrip("*"): entry.description or "" for entry in parsed.params}
    wanted = [name for name in arguments if name[0] != "_"]
    sentences = {"the summary": parsed.short_description or "", **described}
    return [
        *(f"the argument {name}" for name in wanted if name not in described),
        *(f"{name} is no argument" for name in described if name not in wanted),
        *(f"a whole sentence for {name}" for name, words in sentences.items() if not is_sentence(words)),
        *["words of its own"] * bool(POINTS_ELSEWHERE.search(text)),
        *["the result"] * (returns and parsed.returns is None),
        *["the errors"] * (raises and not parsed.raises),
        *["an example"] * (example and not re.search(r"Example:\n.*>>> ", text, re.DOTALL)),
    ]


def is_sentence(words):
    return len(words.split()) >= FEWEST_WORDS and words.rstrip().endswith(".")


def faults_of_function(function, text, **wanted):
    returns = inspect.signature(function).return_annotation is not None
    return faults(text, arguments_of(function), returns=returns, **wanted)


def faults_of(thing, *, in_full=True):
    if not inspect.isclass(thing):
        return faults_of_function(thing, thing.__doc__, raises=in_full and raises_errors(thing), example=in_full)
    maker = vars(thing).get("__post_init__" if dataclasses.is_dataclass(thing) else "__init__")
    raises = in_full and maker is not None and raises_errors(maker)
    return faults(thing.__doc__, described_by(thing), raises=raises, example=in_full and thing.__name__ not in RESULTS)


def described_by(kind):
    """The attributes that the class lists, and its arguments. Only ``load_model`` passes a ``Predictor`` any."""
    listed = docstring_parser.parse(kind.__doc__, docstring_parser.DocstringStyle.GOOGLE).params
    attributes = [entry.arg_name for entry in listed if entry.args[0] == "attribute"]
    takes_arguments = "__init__" in vars(kind) or issubclass(kind, Metric)
    return attributes + (arguments_of(kind.__init__) if takes_arguments and kind.__name__ != "Predictor" else [])


@pytest.mark.parametrize("thing", exported(), ids=lambda thing: thing.__name__)
def test_a_public_name_and_its_members_explain_themselves(thing):
    found = {thing.__name__: faults_of(thing)}
    for name, method, text in public_members(thing) if inspect.isclass(thing) else ():
        found[name] = faults(text) if method is None else faults_of_function(method, text)
    assert {name: lacking for name, lacking in found.items() if lacking} == {}


@pytest.mark.parametrize(("module", "name"), named_in_configs())
def test_what_a_config_names_has_help_for_each_option(module, name):
    assert faults_of(getattr(pytest.importorskip(module), name), in_full=False) == []


def test_each_kind_of_fault_is_found():
    def scaled(x, factor, offset) -> float:
        """Scales.

        Args:
            x: As for ``other``, which says it all.
            factor: The penalty's.
            shift: The number that is added.
        """
        raise NotImplementedError

    assert faults_of(scaled) == [
        "the argument offset",
        "shift is no argument",
        "a whole sentence for the summary",
        "a whole sentence for factor",
        "words of its own",
        "the result",
        "the errors",
        "an example",
    ]
