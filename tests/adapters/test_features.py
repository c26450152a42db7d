import copy
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning.adapters import Features, Settings, extract, fit, pretrained
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import AtTokens, ByLayer, Isotropic, Subspace, Transform
from tests.adapters.support import Encoder, seeded

X, Y = torch.randn(20, 6, generator=seeded(0)), torch.arange(20) % 3
NOISE = Isotropic(0.3)
WITNESS = 2


def run(encoder, data=(X, Y), nuisance=NOISE, **options):
    """The features, and how many rows the encoder saw besides the cache's check."""
    Encoder.rows = 0
    features = extract(encoder, data, nuisance, **{"draws": 2, "cache": "cache", "progress": False} | options)
    return features, Encoder.rows - WITNESS


def assert_same(found, expected):
    assert torch.equal(found.clean, expected.clean)
    assert torch.equal(found.augmented, expected.augmented)


def test_features_are_those_of_a_hand_written_loop():
    encoder = Encoder()
    features, _ = run(encoder, DataLoader(TensorDataset(X, Y), 8), lambda row: row.flip(1))
    encoder.eval()
    torch.testing.assert_close(features.clean, encoder(X))
    torch.testing.assert_close(features.augmented, encoder(X.flip(1)).expand(2, -1, -1))
    assert torch.equal(features.labels, Y)


def test_each_draw_and_batch_has_noise_of_its_own_and_of_the_right_size():
    features, _ = run(nn.Identity(), torch.zeros(128, 50))
    assert features.labels is None
    assert features.augmented.std() == pytest.approx(0.3, rel=0.03)
    assert len(features.augmented.flatten(0, 1).unique(dim=0)) == 256


def test_the_encoders_weights_buffers_and_modes_and_the_random_state_are_unchanged():
    encoder = Encoder()
    encoder.layers[3].eval()
    before, state = copy.deepcopy(encoder.state_dict()), torch.get_rng_state()
    features, _ = run(encoder, DataLoader(TensorDataset(X), 8, shuffle=True), NOISE + ByLayer({"layers.0": NOISE}))
    fit(features, settings=Settings(epochs=1, hidden=4)).after(encoder)
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    assert [layer.training for layer in encoder.layers] == [True, True, True, False]
    assert all(weights.requires_grad and weights.grad is None for weights in encoder.parameters())
    assert not encoder.layers[0]._forward_hooks
    assert torch.equal(torch.get_rng_state(), state)


def test_only_what_is_new_is_encoded():
    encoder, shuffled = Encoder(), DataLoader(TensorDataset(X, Y), 8, shuffle=True)
    first, cold = run(encoder, shuffled)
    torch.rand(1)
    again, warm = run(copy.deepcopy(encoder), shuffled)
    assert_same(again, first)
    assert (cold, warm, run(encoder, shuffled, draws=3)[1]) == (60, 0, 20)


def doubled(self, x):
    return 2 * self.layers(x)


@pytest.mark.parametrize("change", ["weight", "buffer", "setting", "code", "row", "closure", "seed", "inner nuisance"])
def test_a_stale_cache_is_not_used(change, monkeypatch):
    encoder, x, amount = Encoder(), X.clone(), [1.0]
    options = {"data": x, "nuisance": Transform(lambda rows: rows + amount[0] * torch.rand_like(rows))}
    if change == "inner nuisance":
        options["nuisance"] = ByLayer({"layers.0": Subspace(torch.eye(8)[:1], 1.0)})
    old, _ = run(encoder, **options)
    if change == "weight":  # this and the next two are too small for the check of the encoder's output
        encoder.layers[0].weight.data[0, 0] += 1e-5
    elif change == "buffer":
        encoder.layers[1].running_mean[0] += 1e-5
    elif change == "setting":
        encoder.layers[1].eps *= 2
    elif change == "code":
        monkeypatch.setattr(Encoder, "forward", doubled)
    elif change == "row":
        x[11, 3] += 1e-3
    elif change == "closure":
        amount[0] = 1.001
    elif change == "seed":
        options["seed"] = 1
    else:
        options["nuisance"] = ByLayer({"layers.0": Subspace(torch.eye(8)[1:2], 1.0)})
    found, _ = run(encoder, **options)
    assert_same(found, run(encoder, **options, cache=None)[0])
    assert not torch.equal(found.augmented, old.augmented)


def test_code_that_acts_inside_the_encoder_is_never_cached():
    encoder, nuisance = Encoder(), ByLayer({"layers.0": Transform(torch.relu)})
    assert [run(encoder, nuisance=nuisance)[1] for _ in range(2)] == [60, 40]


@pytest.mark.parametrize("fault", ["cut short", "empty", "zeros at the end", "another batch's", "another format"])
def test_a_damaged_file_is_computed_again(fault):
    encoder = Encoder()
    expected, _ = run(encoder)
    path, other, _ = Path("cache").glob("*/*")
    content = path.read_bytes()
    if fault == "another format":
        with safe_open(path, "pt") as file:
            metadata = file.metadata() | {"format": "2"}
        save_file({name: x.clone() for name, x in load_file(path).items()}, path, metadata)
    else:
        witness = content[-WITNESS * 8 * 4 :]
        zeroed = content[: -len(witness) - 40] + bytes(40) + witness
        faults = {"cut short": content[:-9], "empty": b"", "zeros at the end": zeroed}
        path.write_bytes(faults.get(fault, other.read_bytes()))
    found, encoded = run(encoder)
    assert_same(found, expected)
    assert (encoded, run(encoder)[1]) == (20, 0)


def test_a_run_that_is_stopped_while_writing_leaves_whole_files_and_goes_on_from_them(monkeypatch):
    encoder, write, written = Encoder(), Path.write_bytes, []

    def stopped_in_the_third(path, content):
        written.append(write(path, content[: None if len(written) < 2 else 100]))
        if len(written) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", stopped_in_the_third)
        with pytest.raises(KeyboardInterrupt):
            run(encoder)
    assert [path.suffix for path in Path("cache").glob("*/*")] == [".safetensors"] * 2
    found, encoded = run(encoder)
    assert encoded == 20
    assert_same(found, run(encoder, cache=None)[0])


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 2)

    def forward(self, input_ids, attention_mask):
        return {"last_hidden_state": self.embedding(input_ids)}


def test_tokens_are_perturbed_at_their_embedding_and_pooled_without_padding():
    encoder, ids = Text(), torch.tensor([[1, 2, 0], [3, 4, 4]])
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.tensor([1, 0])}
    features, _ = run(encoder, [batch], AtTokens(Transform(lambda x: x + 6), [0, 4]))
    table = encoder.embedding.weight
    torch.testing.assert_close(features.clean, torch.stack([table[[1, 2]].mean(0), table[[3, 4, 4]].mean(0)]))
    torch.testing.assert_close(features.augmented[0] - features.clean, torch.tensor([[0.0, 0.0], [4.0, 4.0]]))
    assert features.labels.tolist() == [1, 0]
    assert (run(encoder, [batch])[0].augmented != features.clean).all()


def test_a_torchvision_transform_draws_anew_for_each_row_and_a_feature_map_is_averaged():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    features, _ = run(nn.Identity(), torch.full((6, 3, 4, 4), 0.5), v2.ColorJitter(brightness=0.5))
    assert torch.equal(features.clean, torch.full((6, 3), 0.5))
    assert len(features.augmented.unique()) == 12


def test_a_hugging_face_folder_gives_its_pooled_output_on_its_own_normalisation():
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=28)
    model, images = transformers.Dinov2Model(config).eval(), torch.rand(3, 3, 28, 28)
    model.save_pretrained("model")
    transformers.BitImageProcessor(image_mean=[0.25] * 3, image_std=[0.5] * 3).save_pretrained("model")
    features, _ = run(pretrained("model", size=28), images)
    torch.testing.assert_close(features.clean, model((images - 0.25) / 0.5).pooler_output)
    assert_same(run(pretrained("model", size=28), images)[0], features)
    assert len(list(Path("cache").iterdir())) == 1
    with pytest.raises(PMHError, match="does not take images of 4 pixels"):
        pretrained("model", size=4)


def test_a_timm_name_gives_the_features_before_the_classifier(monkeypatch):
    timm = pytest.importorskip("timm")
    create, made = timm.create_model, []

    def untrained(name, pretrained, **options):
        made.append(create(name, **options))
        return made[-1]

    monkeypatch.setattr(timm, "create_model", untrained)
    features, _ = run(pretrained("timm/test_resnet", size=32), torch.full((2, 3, 8, 8), 0.75))
    config = made[0].pretrained_cfg
    normalised = (0.75 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    expected = made[0].forward_features(normalised[:, None, None].expand(2, 3, 32, 32)).mean((2, 3))
    torch.testing.assert_close(features.clean, expected)
    assert pretrained("timm/test_vit", size=48)(torch.rand(2, 3, 8, 8)).shape == (2, 64)  # made for 160 pixels
    with pytest.raises(PMHError, match="'timm/absent' could not be loaded"):
        pretrained("timm/absent")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "dinov2"}, "`encoder`: got str"),
        ({"encoder": nn.Flatten(0)}, r"it gave shape \(12,\)"),
        ({"encoder": nn.LSTM(6, 2)}, "it gave a tuple"),
        ({"nuisance": 0.1}, "not a nuisance"),
        ({"nuisance": ByLayer({"layers.9": NOISE})}, "Did you mean"),
        ({"nuisance": lambda x: x / 0, "encoder": nn.Identity()}, "NaN or infinity"),
        ({"data": X.to(torch.uint8)}, "images / 255"),
        ({"data": []}, "no samples"),
        ({"data": [["text"]]}, "without tensors"),
        ({"draws": 0}, "`draws`: got 0"),
        ({"cache": Path(__file__)}, "cannot be written"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(PMHError, match=message):
        run(**{"encoder": Encoder()} | options)


def test_a_layer_that_never_runs_is_refused():
    encoder = Encoder()
    encoder.spare = nn.Identity()
    with pytest.raises(PMHError, match="'spare' is not called"):
        run(encoder, nuisance=ByLayer({"spare": NOISE}))


def test_features_of_ones_own_must_agree_in_shape():
    with pytest.raises(PMHError, match=r"pass `augmented\[None\]"):
        Features(X, X)
