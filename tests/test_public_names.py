"""The public surface: what it hands back can be named, and its base classes can be subclassed."""

import ast
import importlib
import inspect
import re
import typing
from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger
from torch.nn import functional as F

from pmh_lightning import PMHCallback
from pmh_lightning.callbacks import FeaturePenalty
from pmh_lightning.nuisance import Isotropic
from pmh_lightning.study import study
from tests.callbacks.test_schemes import written_out
from tests.support import ByHand, Net, assert_same_training, exact, fit, loader

ROOT = Path(__file__).parents[1]


def public_objects():
    files = [path for path in ROOT.glob("pmh_lightning/**/*.py") if "\n__all__" in path.read_text()]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in files]
    modules = [importlib.import_module(name) for name in names if "._" not in name]
    return [getattr(module, name) for module in modules for name in module.__all__]


def classes_in(annotation):
    if inspect.isclass(annotation) and not typing.get_args(annotation):
        return {annotation}
    return set().union(*map(classes_in, typing.get_args(annotation)))


def test_every_type_that_is_returned_is_exported():
    public, returned = public_objects(), set()
    for thing in public:
        members = (
            [m for name, m in vars(thing).items() if not name.startswith("_")] if inspect.isclass(thing) else [thing]
        )
        functions = [getattr(member, "fget", getattr(member, "__func__", member)) for member in members]
        annotations = [inspect.signature(f).return_annotation for f in functions if inspect.isfunction(f)]
        fields = getattr(thing, "__dataclass_fields__", {}).values()
        returned = returned.union(*map(classes_in, [*annotations, *(f.type for f in fields if f.name[0] != "_")]))
    assert {kind for kind in returned if kind.__module__.startswith("pmh_") and kind not in public} == set()


def test_a_task_imports_only_public_names():
    """``own`` has no code, and only gives the library's tables and folders the names that configs know."""
    trees = [ast.parse(path.read_text()) for path in (ROOT / "tasks").rglob("*.py") if path.parent.name != "own"]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not [name for n in imports if isinstance(n, ast.Import) for name in n.names if "pmh_lightning" in name.name]
    ours = [n for n in imports if isinstance(n, ast.ImportFrom) and n.module.startswith("pmh_lightning")]
    for node in ours:
        if "pmh_lightning.domains." in node.module:
            pytest.importorskip("timm")
        public = getattr(importlib.import_module(node.module), "__all__", ())
        assert {name.name for name in node.names} <= set(public), node.module
        assert "._" not in node.module


def test_the_library_reaches_no_task_by_a_string():
    """Only the configs are found by their package's name. A migration knows what stored files say."""
    files = [path for path in (ROOT / "pmh_lightning").rglob("*.py") if "migrations" not in path.parts]
    assert {name for path in files for name in re.findall(r"pmh_tasks\.\w+", path.read_text())} == {"pmh_tasks.configs"}


def test_no_class_name_means_two_things():
    trees = [
        ast.parse(path.read_text()) for folder in ("pmh_lightning", "tasks") for path in (ROOT / folder).rglob("*.py")
    ]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_callbacks_arguments_can_be_read_back_and_changed_before_fit():
    given = {"layers": ["backbone"], "scheme": "paired", "cap": 0.5, "warmup": 3, "seed": 4, "signal": torch.ones(1, 6)}
    callback = PMHCallback(Isotropic(1), **given)
    expected = PMHCallback.__init__.__kwdefaults__ | given
    assert all(getattr(callback, name) is value for name, value in expected.items())
    callback = exact(weight=5)
    callback.weight = 0.7
    assert_same_training(fit(Net(), callback), fit(ByHand("mixed")))


def test_loggers_get_the_callbacks_settings_as_hyperparameters(tmp_path):
    fit(Net(), PMHCallback(Isotropic(0.1), weight=2.0), logger=(logger := CSVLogger(tmp_path)))
    saved = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    assert (saved["pmh/nuisance"], saved["pmh/weight"], saved["pmh/scheme"]) == ("Isotropic(sigma=0.1)", 2.0, "mixed")


def test_a_seed_that_a_checkpoint_overrides_is_named():
    with pytest.warns(UserWarning, match="`seed` is 0, as in the training that is resumed, and not 5"):
        exact(seed=5).load_state_dict(exact(seed=0).state_dict())


class SmallFeatures(FeaturePenalty):
    def penalty(self, features, batch):
        return features[-1].square().mean()


def test_a_users_own_baseline_trains_as_written_and_is_an_arm_of_a_study(tmp_path):
    def by_hand(net, x, y):
        return F.cross_entropy(net(x), y) + 0.3 * net.backbone(x).square().mean()

    assert_same_training(fit(Net(), SmallFeatures(0.3)), fit(written_out(by_hand)))
    options = {"arms": ["erm", "small"], "baselines": {"small": SmallFeatures(3)}, "trainer": {"max_epochs": 2}}
    result = study(Net, lambda: (loader(), loader()), Isotropic(0.1), out=tmp_path, seeds=1, **options)
    assert result.settings["baselines"] == {"small": {"SmallFeatures": {"weight": 3}}}
    assert result.values("tdi")["small"] != result.values("tdi")["erm"]
