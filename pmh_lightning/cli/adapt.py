"""``pmh adapt``."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, seed_everything
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.model_helpers import is_overridden
from rich import box
from rich.console import Console
from rich.table import Table
from torch import nn

from pmh_lightning import adapters
from pmh_lightning._batches.loaders import first_loader
from pmh_lightning._storage.files import made, require_own
from pmh_lightning.adapters.cache import DEFAULT_CACHE
from pmh_lightning.adapters.comparison import SEEDS, require_comparison
from pmh_lightning.adapters.settings import METHODS
from pmh_lightning.adapters.training import make_trainer, require_fit
from pmh_lightning.cli.task_options import NamedTask, TaskParser, require_task
from pmh_lightning.errors import PMHError, require_choice, require_count
from pmh_lightning.nuisance import Nuisance

_SPLITS = ("train", "val", "test")


def run(command: str, arguments: list[str]) -> None:
    require_task(arguments)
    parser = _parser()
    given = parser.parse_args(arguments)
    require_count("draws", given.draws)
    if given.seeds is not None and not given.study:
        raise PMHError("`seeds`: only a study has several. Add `--study`, or leave `--seeds` out.")
    methods = _names(given.methods) or (list(METHODS) if given.study else ["markov_wasserstein"])
    names = _chosen_nuisances(list(given.nuisances), _names(given.only))
    out = made(Path(given.out).expanduser())
    for name in names:
        _require_own(out / name, methods)
    seed_everything(0, verbose=False)  # so that a random split of the data is the same in each run and process
    config = parser.instantiate(given)
    if config.study:
        config.seeds = SEEDS if config.seeds is None else config.seeds
        require_comparison(methods, config.seeds, config.adapter)
    else:
        for method in methods:
            require_fit(method, config.adapter)
    config.encoder.to(make_trainer(config.trainer).strategy.root_device)
    config.data.prepare_data()
    config.data.setup("fit")
    for name in names:
        (_study if config.study else _fit)(config, name, methods, out / name)
        rank_zero_only(parser.save)(given, out / name / "config.yaml", overwrite=True, multifile=False)


def _require_own(folder: Path, methods: list[str]) -> None:
    """What an earlier ``pmh adapt`` wrote there may be replaced, and nothing else."""
    require_own(folder, "comparison.json", [], "a comparison's")
    for path in (folder / f"{method}.safetensors" for method in methods):
        if path.exists():
            adapters.Adapter.load(path)
    path = folder / "config.yaml"
    if path.exists() and not re.search(rb"(?m)^out: ", path.read_bytes()):
        raise PMHError(f"`out`: {path} is not one that `pmh adapt` wrote. Choose another folder.")


class _TaskWithEncoder(NamedTask):
    section = "encoder"


class _AdaptParser(TaskParser):
    def format_help(self, *args: Any, **kwargs: Any) -> str:
        """Without the hundreds of known subclasses of ``nn.Module``."""
        return re.sub(r",\s+known\s+subclasses:[^)]*", "", super().format_help(*args, **kwargs))


def _parser() -> TaskParser:
    parser = _AdaptParser(prog="pmh adapt", description="Fits an adapter on a frozen encoder, for each nuisance.")
    parser.add_config_option()
    parser.add_task_argument(_TaskWithEncoder, "The name of a built-in task with a frozen encoder, or a config file.")
    add = parser.add_argument
    add(
        "--out", type=str, required=True, help="The folder to write the adapters into, with a folder for each nuisance."
    )
    add("--encoder", type=nn.Module, required=True, help="The frozen encoder whose features are adapted.")
    add(
        "--data",
        type=LightningDataModule,
        required=True,
        help="The DataModule that gives the encoder's inputs. Only `--study` and `--head` need labels.",
    )
    add(
        "--nuisances",
        type=dict[str, Nuisance],
        required=True,
        help="The nuisances, by name. Each gets adapters of its own.",
    )
    add("--only", type=str, nargs="+", help="The names of the nuisances to fit adapters for. By default all are used.")
    add("--head", type=nn.Module | None, help="The existing classifier of the encoder's features.")
    add("--draws", type=int, default=3, help="The number of times that each training sample is augmented.")
    add(
        "--cache",
        type=str | None,
        default=DEFAULT_CACHE,
        help="The folder where features are kept between runs, or null to keep none.",
    )
    add(
        "--methods",
        type=str,
        nargs="+",
        help=f"The methods to fit, out of {', '.join(METHODS)}. By default it fits markov_wasserstein, or all of them "
        "with `--study`.",
    )
    add("--study", action="store_true", help="Tune the methods on validation data, and compare them on test data.")
    add("--seeds", type=int | None, help=f"The number of seeds, with `--study`. By default it is {SEEDS}.")
    parser.add_class_arguments(adapters.Settings, "adapter")
    add("--trainer", type=dict[str, Any], default={}, help="Arguments for Lightning's Trainer, such as `devices`.")
    return parser


def _fit(config: Any, name: str, methods: list[str], folder: Path) -> None:
    train = _features(config, name, "train")
    scored = _features(config, name, "val") if is_overridden("val_dataloader", config.data) else train
    measured = {"none": adapters.damage(nn.Identity(), scored, config.head)}
    for method in methods:
        adapter = adapters.fit(train, method, config.adapter, trainer=config.trainer)
        rank_zero_only(adapter.save)(folder / f"{method}.safetensors")
        head = config.head if adapter.out_features == adapter.in_features else None
        measured[method] = adapters.damage(adapter, scored, head)
    _show(f"{name}, on the {'training' if scored is train else 'validation'} data", _table(measured), folder)


def _study(config: Any, name: str, methods: list[str], folder: Path) -> None:
    for split in _SPLITS:
        if not is_overridden(f"{split}_dataloader", config.data):
            raise PMHError(
                f"`data`: a study needs a `{split}_dataloader`, which {type(config.data).__name__} lacks. Add one."
            )
    config.data.setup("test")
    train, val, test = (_features(config, name, split) for split in _SPLITS)
    options = {"seeds": config.seeds, "settings": config.adapter, "head": config.head, "trainer": config.trainer}
    result = adapters.compare(train, val, test, methods=methods, progress=_is_first_process(), **options)
    rank_zero_only(result.save)(folder / "comparison.json")
    for method, adapter in result.adapters.items():
        rank_zero_only(adapter.save)(folder / f"{method}.safetensors")
    _show(name, str(result), folder)


def _features(config: Any, name: str, split: str) -> adapters.Features:
    return adapters.extract(
        config.encoder,
        _Batches(config.data, split),
        config.nuisances[name],
        draws=config.draws if split == "train" else 1,
        cache=config.cache,
        seed=_SPLITS.index(split),
        progress=_is_first_process() and f"{name}, {split} features",
    )


class _Batches:
    """A split's batches as a model would get them."""

    def __init__(self, data: LightningDataModule, split: str) -> None:
        loader = first_loader(getattr(data, f"{split}_dataloader")())
        self._data, self._loader, self.dataset = data, loader, getattr(loader, "dataset", loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            yield self._data.on_after_batch_transfer(self._data.on_before_batch_transfer(batch, 0), 0)


def _is_first_process() -> bool:
    """Under DDP every process runs the command. The later ones find the features in the cache."""
    return rank_zero_only(lambda: True, default=False)()


def _names(given: list[str] | None) -> list[str]:
    names = (name.strip().lower().replace("-", "_") for item in given or [] for name in item.split(","))
    return list(dict.fromkeys(name for name in names if name))


def _chosen_nuisances(names: list[str], only: list[str]) -> list[str]:
    if not names or not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise PMHError("`nuisances`: give one or more by name. A name becomes a folder's: use letters, digits, _ or -.")
    as_typed = {name.lower().replace("-", "_"): name for name in names}
    for name in only:
        require_choice("only", name, as_typed)
    return [as_typed[name] for name in only] or names


def _table(measured: Mapping[str, adapters.Damage]) -> Table:
    table = Table("measure", *measured, box=box.SIMPLE_HEAD, pad_edge=False)
    columns = [asdict(found) for found in measured.values()]
    worse = [method for method, found in measured.items() if found.drift > measured["none"].drift]
    if worse:
        table.caption = f"The drift rose under {', '.join(worse)}. Give more samples, or raise `--draws`."
    for name, without in columns[0].items():
        if without is not None:
            table.add_row(name.replace("_", " "), *("–" if c[name] is None else f"{c[name]:.3f}" for c in columns))
    return table


@rank_zero_only
def _show(title: str, body: Table | str, folder: Path) -> None:
    console = Console(width=120, markup=False, highlight=False, emoji=False)
    console.print(title, style="bold")
    console.print(body)
    console.print(f"Wrote {folder}\n", soft_wrap=True)
