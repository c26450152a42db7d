from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from rich.console import Console
from rich.text import Text
from torch import nn

from pmh_lightning._engine import attributes_kept, tensors_kept
from pmh_lightning._probing import scores
from pmh_lightning._storage.files import made, require_own
from pmh_lightning._storage.weights import weights_for
from pmh_lightning._trainers import ONE_DEVICE, evaluator_for, lightning_hushed, namespace_of, versions
from pmh_lightning.diagnosis import report
from pmh_lightning.diagnosis.checkpoints import Checkpoints, named, weights_kept
from pmh_lightning.diagnosis.examination import Examination, Test
from pmh_lightning.diagnosis.examiner import Examiner
from pmh_lightning.diagnosis.result import FILE_NAME, Diagnosis
from pmh_lightning.diagnosis.sample import Sample, as_dataset
from pmh_lightning.diagnosis.settings import Request
from pmh_lightning.diagnosis.subject import Measure, Wrapped
from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.randomness import forked


def diagnose(
    model: nn.Module | Mapping[str, nn.Module],
    data: Any = None,
    *,
    checkpoints: Checkpoints | None = None,
    out: str | Path | None = None,
    score: str | Measure | Literal[False] | None = None,
    higher_is_better: bool | None = None,
    loss: Measure | None = None,
    encoder: str | None = None,
    layers: str | Sequence[str] | None = None,
    inject: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    noise: Sequence[float] | None = None,
    corruptions: Sequence[str] | None = None,
    radii: Sequence[float] | None = None,
    attack_steps: int = 10,
    rows: int | None = 1000,
    trainer: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Diagnosis:
    """Find where a trained model is fragile, by measuring it under noise, corruptions and adversarial attacks.

    It measures the model's score and how far each layer's features move, and prints a summary. The model is left as it
    was.

    Args:
        model: Any module, or a mapping from names to several. A LightningModule with a ``test_step`` is scored by it,
            and attacked through its ``training_step``. Any other module is called with a batch's inputs.
        data: A DataLoader, a Dataset, a pair ``(x, y)`` or a LightningDataModule. By default it is the module's own
            test data.
        checkpoints: Files of weights to load into ``model`` in turn, as one path, a list, or a mapping from names to
            paths.
        out: The folder to write ``report.html``, ``diagnosis.json`` and ``diagnosis.csv`` into. By default nothing is
            written.
        score: The name under which ``test_step`` logs the score, a torchmetrics Metric, or a function of predictions
            and labels. By default it is accuracy for classes, and the mean squared error for values. Pass False for an
            encoder with no head.
        higher_is_better: Whether a higher score is a better one. By default it follows from a usual name, such as
            accuracy or loss.
        loss: The function of predictions and labels that the attacks raise. By default it is the cross-entropy or the
            squared error.
        encoder: The dotted name of the submodule or method that makes the features. By default it is found from what
            the model calls.
        layers: The dotted names or globs of the layers to measure, of which the last is taken as the features. By
            default they are a few stages of the encoder, what enters the head, and the head.
        inject: The place where the input is changed: the name of a submodule, for its output, or ``"input:NAME"`` for
            one of the encoder's inputs. By default it is the input of measurements, or the embedding of token ids.
        mean: The mean that the images were normalised with, as one number or one for each channel. With it or ``std``,
            noise and radii are in the units of pixels from 0 to 1.
        std: The standard deviation that the images were normalised with, as one number or one for each channel.
        noise: The standard deviations of Gaussian noise to test. By default there are four that suit the inputs.
        corruptions: The corruptions to test, out of noise, blur, brightness, contrast, jpeg, occlusion and rotation. By
            default all are tested, if the inputs are images.
        radii: The largest change of any input value that the FGSM and PGD attacks may make. By default there are three
            radii that suit the inputs.
        attack_steps: The number of gradient steps in each PGD attack.
        rows: The number of samples that are drawn from the data and held in memory. None reads all the data again for
            each test.
        trainer: Arguments for Lightning's Trainer, such as ``precision``. It runs on one device.
        seed: The seed that draws the samples and the noise.

    Returns:
        Every measurement, by model, test, level and layer.

    Raises:
        PMHError: If an argument is invalid, if a checkpoint does not fit the model, if the data is empty, or if ``out``
            holds files of the same names that no diagnosis wrote.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> data = torch.randn(16, 4), torch.arange(16) % 2
        >>> result = diagnose(model, data, noise=[0.5], radii=[])  # doctest: +ELLIPSIS
        <BLANKLINE>
        ...
        >>> result.value(test="noise", measure="drift") > 0
        True
    """
    request = Request(noise, radii, attack_steps, corruptions, mean, std)
    if rows is not None:
        require_number("rows", rows, positive=True)
    subjects = _subjects(model, checkpoints)
    folder = None if out is None else _own_folder(Path(out).expanduser())
    result = Diagnosis(None, True, {"checkpoints": {name: str(path) for name, (_, path) in subjects.items() if path}})
    data = as_dataset(data, next(iter(subjects.values()))[0])
    sample, tests, console = Sample(rows, seed), None, Console(markup=False, highlight=False, emoji=False)
    # In a notebook, rich's spinner would ask for ipywidgets at every test.
    spinning = Console(quiet=True, force_jupyter=False) if console.is_jupyter else console
    with lightning_hushed(), spinning.status("") as status:
        for name, (network, path) in subjects.items():
            has_own_step = _has_test_step(network) and not callable(score) and score is not False and loss is None
            if isinstance(score, str) and not has_own_step:
                raise PMHError(
                    "`score`: only a module with a `test_step` logs a score by name. Give a function, or a Metric."
                )
            module: Any = network if has_own_step else Wrapped(network, True if score is None else score, loss)  # type: ignore[arg-type]
            features = "" if layers is None and score is False else layers
            examiner = Examiner(network, (encoder, features, inject), adds_stages=layers is None, seed=seed)
            with _as_it_was(network, path):
                test = _test(module, data, sample, examiner, trainer or {}, seed)
                examination = Examination(name, examiner, test, result, lambda text: status.update(Text(text)))
                logged = examination.start()
                if tests is None:
                    tests = request.for_inputs(examiner.inputs, result.notes)
                    _choose_score(result, logged, score, higher_is_better)
                examination.finish(tests)
    assert tests is not None
    result.notes = list(dict.fromkeys(result.notes))
    result.settings |= {"noise": tests.noise, "radii": tests.radii, "attack_steps": tests.attack_steps, "seed": seed}
    result.settings |= {"in_pixels": tests.units.clamp is not None, "mean": tests.units.mean, "std": tests.units.std}
    result.settings["versions"] = versions()
    report.print_summary(result, console)
    if folder is not None:
        result.save(folder)
        report.page_of(result).write_html(folder / "report.html")
        console.print(f"Wrote {folder / 'report.html'}, with {FILE_NAME} and diagnosis.csv beside it", soft_wrap=True)
    return result


def _subjects(model: Any, checkpoints: Checkpoints | None) -> dict[str, tuple[nn.Module, Path | None]]:
    models = model if isinstance(model, Mapping) else {type(model).__name__: model}
    if not models or not all(isinstance(network, nn.Module) for network in models.values()):
        raise PMHError("`model`: give an nn.Module, or a mapping from names to them.")
    if not checkpoints:
        return {str(name): (network, None) for name, network in models.items()}
    if isinstance(model, Mapping):
        raise PMHError(
            "`checkpoints`: they are loaded into one model. Give one, or load each model's weights yourself."
        )
    paths = named(checkpoints)
    for path in paths.values():
        weights_for(model, path, "checkpoints")  # so that the last file's fault does not end the work on the others
    return {name: (model, path) for name, path in paths.items()}


def _own_folder(folder: Path) -> Path:
    require_own(folder, FILE_NAME, ["report.html", "diagnosis.csv"], "a diagnosis's")
    return made(folder)


def _has_test_step(model: nn.Module) -> bool:
    namespace = namespace_of(model)
    return namespace is not None and is_overridden("test_step", model, namespace.LightningModule)


@contextmanager
def _as_it_was(model: nn.Module, checkpoint: Path | None) -> Iterator[None]:
    """A Trainer leaves a module on the CPU, and one of true half precision leaves its weights rounded."""
    like = next(model.parameters(), torch.empty(0))
    with ExitStack() as undo:
        if checkpoint is not None:
            undo.enter_context(weights_kept(model))
            model.load_state_dict(weights_for(model, checkpoint, "checkpoints"))
        undo.enter_context(tensors_kept(model))
        for module in model.modules():  # a move to some kinds of device replaces the parameters themselves
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                undo.callback(module.register_parameter, name, parameter)
        undo.callback(model.to, like.device)
        yield


def _test(module: Any, data: Any, sample: Sample, examiner: Examiner, options: Mapping[str, Any], seed: int) -> Test:
    def test(*callbacks: Any, **limits: Any) -> list[Mapping[str, float]]:
        evaluator = evaluator_for(module, {**options, **ONE_DEVICE, **limits}, [examiner, *callbacks])
        with attributes_kept(module.modules()), forked(torch.device("cpu"), seed):
            if data is not None and not hasattr(data, "prepare_data"):
                return evaluator.test(module, sample.of(data), verbose=False)
            with sample.standing_in(module if data is None else data):
                return evaluator.test(module, datamodule=data, verbose=False)

    return test


def _choose_score(result: Diagnosis, logged: Mapping[str, float], given: Any, higher_is_better: bool | None) -> None:
    if not logged and not isinstance(given, str):
        result.notes += ["There is no score, as no labels were found or none was logged."] * (given is not False)
        return
    result.score = scores.score_name(given if isinstance(given, str) else None, logged, "test_step")
    stated = getattr(given, "higher_is_better", None) if higher_is_better is None else higher_is_better
    result.higher_is_better = scores.direction_of(result.score) if stated is None else stated
