"""Files that earlier versions wrote, with ``write.py``. The oracle is what those versions went on to compute."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pmh_lightning import adapters
from pmh_lightning.cli import main
from pmh_lightning.diagnosis import Diagnosis
from pmh_lightning.nuisance import Nuisance, Subspace
from pmh_lightning.nuisance.files import as_plain
from tests.stored import programs

FIRST, RELEASE = (Path(__file__).parent / commit for commit in ("4ccee1c", "1c2436e"))


def content_of(path):
    return json.loads(path.read_bytes())


@pytest.mark.parametrize("version", [FIRST, RELEASE, RELEASE.with_name("2779856")], ids=lambda path: path.name)
def test_a_subspace_keeps_its_directions_and_sizes(version):
    found, expected = Subspace.load(version / "subspace.safetensors"), programs.subspace()
    torch.testing.assert_close((found.basis, found.sigma, found.eigengap), (expected.basis, expected.sigma, 2.5))


@pytest.mark.parametrize("version", [RELEASE, RELEASE.with_name("2779856")], ids=lambda path: path.name)
def test_a_composed_nuisance_keeps_every_part(version):
    found = Nuisance.load(version / "composed.safetensors")
    assert repr(found) == repr(programs.composed())
    estimate, pixels = found.nuisances["a"].parts
    torch.testing.assert_close(estimate.basis.abs(), torch.full((1, 6), 6**-0.5))
    assert estimate.evidence.samples == 40
    assert as_plain(pixels)["clamp"] == [0, 1]
    torch.testing.assert_close(found.nuisances["b"].nuisance.nuisance.basis, programs.subspace().basis)


@pytest.mark.parametrize(
    "checkpoint",
    sorted(
        [*FIRST.glob("runs/*.ckpt"), *RELEASE.glob("runs/*.ckpt"), *RELEASE.with_name("2779856").glob("runs/*.ckpt")]
    ),
    ids=lambda p: f"{p.parts[-3]}-{p.stem}",
)
def test_a_resumed_run_ends_at_the_weights_that_its_version_reached(checkpoint):
    found = programs.train(checkpoint.stem, ckpt_path=checkpoint)
    # Kernels for AVX2 and for AVX-512 round differently, which moves one variance by 1.3e-5 of its size.
    torch.testing.assert_close(dict(found), load_file(checkpoint.with_suffix(".safetensors")), atol=2e-5, rtol=3e-5)


def test_a_diagnosis_keeps_every_measurement_and_is_reported_again():
    found, stored = Diagnosis.load(RELEASE / "diagnosis"), content_of(RELEASE / "diagnosis/diagnosis.json")
    assert found.models == ["matched", "signal"]
    for measurement, row in zip(found.measurements, stored["measurements"], strict=True):
        assert asdict(measurement).items() >= row.items()
    main(["report", shutil.copytree(RELEASE / "diagnosis", "diagnosis")])
    assert "signal" in Path("diagnosis/report.html").read_text(encoding="utf-8")


def test_an_audit_is_made_again_with_the_same_findings():
    def measured(folder):
        findings = content_of(folder / "audit.json")["findings"]
        renamed = {"not run": "not settled"}  # which is what format 3 calls a run that settles nothing
        return {(f["task"], f["study"], renamed.get(f["mark"], f["mark"]), f["ours"]) for f in findings if f["ours"]}

    main(["audit", shutil.copytree(RELEASE / "audit", "audit")])
    assert measured(Path("audit")) >= measured(RELEASE / "audit") != set()


def test_an_adapter_gives_the_same_output():
    found = adapters.Adapter.load(RELEASE / "adapter.safetensors")(programs.normal(6, 4, 5))
    torch.testing.assert_close(found, load_file(RELEASE / "adapter_output.safetensors")["output"])


def test_a_comparison_of_adapters_keeps_its_runs_and_its_verdict():
    found, stored = adapters.Comparison.load(RELEASE / "adapters.json"), content_of(RELEASE / "adapters.json")
    for name in ("runs", "trials", "setup", "meets_target"):
        assert getattr(found, name) == stored[name]
    assert "markov_wasserstein" in str(found)


def test_cached_features_are_not_computed_again():
    encoder, sizes = programs.frozen_encoder(), []
    expected = programs.cached_features(None, encoder)
    encoder.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    found = programs.cached_features(shutil.copytree(RELEASE / "cache", "cache"), encoder)
    torch.testing.assert_close((found.clean, found.augmented), (expected.clean, expected.augmented))
    assert len(list(Path("cache").rglob("*"))) == len(list(RELEASE.glob("cache/**/*")))
    assert max(sizes) < len(found.clean)
