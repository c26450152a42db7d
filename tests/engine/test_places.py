"""With no argument, δ goes on the measurements and never on a label."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pmh_lightning import GeometryMonitor, PMHCallback
from pmh_lightning.callbacks import AdversarialTraining
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import PGD
from pmh_lightning.nuisance import Blur, ByLayer, Isotropic, Transform
from tests.engine.test_features import Step, assert_as_by_hand, network, of_logits, stack
from tests.support import EXACT, Recorded, batches, exact, fit, trainer, weights, wobble

LABELS = torch.tensor([0, 1, 2, 1])


def moving(*places):
    return lambda batch: tuple(wobble(x) if index in places else x for index, x in enumerate(batch))


def shifted(x):
    """Keeps an image between 0 and 1, and would show any padding in its mean."""
    return 0.5 * x + 0.4 * x.mean((-2, -1), keepdim=True) + 0.05


def with_shifted(**options):
    return lambda: PMHCallback(Transform(shifted), **EXACT | options)


def pooling(dimensions=2, width=8):
    convolution = {2: nn.Conv2d, 3: nn.Conv3d}[dimensions]
    return network(lambda net, x: net.conv(x).tanh().flatten(2).mean(2), conv=lambda: convolution(3, width, 1))


def joining(forward, **layers):
    """A network whose ``forward`` gives the features, and then goes through a head."""
    make = network(forward, **layers)

    def with_head():
        net = make()
        net.head, net.phi = nn.Linear(8, 3), lambda *inputs: forward(net, *inputs)
        net.__class__ = type("WithHead", (nn.Module,), {"forward": _through_head(forward)})
        return net

    return with_head


def _through_head(forward):
    def through_head(net, *inputs):
        return net.head(forward(net, *inputs))

    through_head.__wrapped__ = forward  # for the names of its arguments
    return through_head


def phi(net, batch):
    return net.phi(*batch[:-1])


def test_a_float_target_that_comes_first_and_has_no_telling_name_is_left_alone():
    make = network(lambda net, a, b: F.mse_loss(net.head(net.body(b)), a), body=stack(6, 8), head=stack(8, 6))
    data = [(torch.randn(4, 6), torch.randn(4, 6))]
    assert_as_by_hand(make, lambda net, b: net(*b), lambda net, b: net.body(b[1]), data, moved=moving(1))


@pytest.mark.parametrize(
    "join", [lambda h, x: torch.cat([h, x], 1), lambda h, x: F.pad(h, (0, 6)) + F.pad(x, (4, 0))], ids=["cat", "sum"]
)
def test_numbers_beat_the_categories_before_them(join):
    make = joining(
        lambda net, a, b: net.body(net.norm(join(net.table(a).flatten(1), b))),
        table=lambda: nn.Embedding(5, 2),
        norm=lambda: nn.LayerNorm(10),
        body=stack(10, 8),
    )
    assert_as_by_hand(make, of_logits, phi, [(torch.randint(5, (4, 2)), torch.randn(4, 6), LABELS)], moved=moving(1))


@pytest.mark.parametrize("beside", ["a recurrent state", "an additive mask", "a few numbers"])
def test_token_ids_beat_what_only_comes_with_them(beside):
    def forward(net, input_ids, other):
        h = net.table(input_ids)
        if beside == "a recurrent state":
            return net.rnn(h, other)[0][:, -1]
        if beside == "an additive mask":
            return net.body(((net.body(h) @ h.mT + other).softmax(-1) @ h).mean(1))
        return net.body(torch.cat([h.mean(1)[:, :6], other], 1))

    make = joining(
        forward, table=lambda: nn.Embedding(9, 8), rnn=lambda: nn.GRU(8, 8, batch_first=True), body=stack(8, 8)
    )
    other = torch.randn(
        {"a recurrent state": (1, 4, 8), "an additive mask": (4, 5, 5), "a few numbers": (4, 2)}[beside]
    )
    noise = Recorded(Isotropic(0.1))
    fit(
        Step(make, of_logits), PMHCallback(noise), data=batches((torch.randint(9, (4, 5)), other, LABELS)), max_epochs=1
    )
    assert {x.shape[1:] for x in noise.rows} == {(5, 8)}


def on_bytes(check=lambda image: None):
    def forward(net, speed, frame):
        check(frame)
        return net.body(torch.cat([net.pool(frame / 255), speed], 1))

    frames = torch.randint(256, (4, 3, 5, 5), dtype=torch.uint8)
    return joining(forward, pool=pooling(), body=stack(10, 8)), [(torch.randn(4, 2), frames, LABELS)]


def require_bytes(image):
    assert image.dtype == torch.uint8


def test_an_image_of_bytes_beats_a_vector_and_stays_bytes():
    make, data = on_bytes(require_bytes)

    def moved(batch):
        return batch[0], (255 * shifted(batch[1] / 255)).round().to(torch.uint8), batch[2]

    assert_as_by_hand(make, of_logits, phi, data, with_shifted(), moved=moved)


def test_a_derivative_with_respect_to_bytes_needs_a_model_that_takes_floats():
    def train(check, prepare=lambda frames: frames):
        make, [(speed, frames, labels)] = on_bytes(check)
        callback = PMHCallback(Isotropic(0.1), scheme="paired", penalty="jvp", seed=0, **EXACT)
        return weights(fit(Step(make, of_logits), callback, data=batches((speed, prepare(frames), labels))))

    with pytest.raises(PMHError, match=r"holds bytes.*Convert the images to floats"):
        train(require_bytes)
    assert train(lambda image: None).isfinite().all()
    assert train(lambda image: None, torch.Tensor.float).isfinite().all()


class Holder:
    def __init__(self, tensors):
        self.sizes, self.tensors = [len(tensors)], tensors


@pytest.mark.parametrize("holder", [Holder, lambda x: SimpleNamespace(tensors=x)])
def test_an_input_inside_an_object_of_any_class_is_found(holder):
    make = network(lambda net, a, b: F.mse_loss(net.head(net.body(a.tensors)), b), body=stack(6, 8), head=stack(8, 6))
    data = [(torch.randn(4, 6), torch.randn(4, 6))]
    assert_as_by_hand(make, lambda net, b: net(holder(b[0]), b[1]), lambda net, b: net.body(b[0]), data)


def padded(images):
    return torch.stack([F.pad(x, (0, 9 - x.shape[-1])) for x in images])


def images(*widths):
    return [torch.rand(3, 6, width) for width in widths]


@pytest.mark.parametrize("inject", [None, "input:images"])
@pytest.mark.parametrize("widths", [(5, 5, 5, 5), (5, 9, 7, 6)])
def test_every_image_of_a_list_is_perturbed_without_its_padding(widths, inject):
    make = joining(lambda net, images: net.pool(padded(images)), pool=pooling())
    data = [(images(*widths), LABELS), (images(*widths[1:]), LABELS[1:]), (images(8), LABELS[:1])]
    moved = {"moved": lambda batch: ([shifted(x) for x in batch[0]], batch[1])}
    assert_as_by_hand(make, of_logits, phi, data, with_shifted(inject=inject), **moved)


def test_an_attack_reaches_every_image_of_a_list():
    seen = []
    make = joining(lambda net, images: seen.append(images) or net.pool(padded(images)), pool=pooling())
    clean = images(5, 9, 7, 6)
    fit(Step(make, of_logits), AdversarialTraining(PGD(0.1)), data=batches((clean, LABELS)), max_epochs=1)
    assert all(0 < (after - before).abs().max() < 0.1001 for before, after in zip(clean, seen[-1], strict=True))


def test_the_pathways_of_a_video_get_the_same_draw():
    seen = []

    def forward(net, clips):
        seen.append(clips)
        return net.slow(clips[0]) + net.fast(clips[1])

    video = torch.rand(4, 3, 8, 4, 4)
    brighter = Transform(lambda x: x * torch.rand(len(x), *[1] * (x.ndim - 1)))
    module = Step(joining(forward, slow=pooling(3), fast=pooling(3)), of_logits)
    fit(module, PMHCallback(brighter, fraction=1), data=batches(([video[:, :, ::4], video], LABELS)), max_epochs=1)
    slow, fast = seen[-1]
    assert not torch.allclose(fast, video)
    torch.testing.assert_close(slow, fast[:, :, ::4])


def graph():
    data = pytest.importorskip("torch_geometric.data").HeteroData()
    data["user"].x, data["item"].x, data["item"].y = torch.randn(4, 5), torch.randn(4, 6), LABELS
    data["user", "buys", "item"].edge_index = torch.randint(4, (2, 9))
    data["item", "sells", "user"].edge_index = torch.randint(4, (2, 9))
    return data


def with_moved(*types):
    def moved(data):
        data = data.clone()
        for name in types:
            data[name].x = wobble(data[name].x)
        return data

    return moved


def test_of_one_copy_of_a_layer_for_each_type_of_node_the_one_in_the_loss_is_the_head():
    pyg = pytest.importorskip("torch_geometric.nn")
    data, read = graph(), []

    def make():
        net = pyg.to_hetero(pyg.GraphSAGE((-1, -1), 8, 2, 3, jk="last"), data.metadata())
        net(data.x_dict, data.edge_index_dict)
        return net

    def logits(net, data):
        return net(data.x_dict, data.edge_index_dict)["item"]

    def features(net, data):
        with net.lin.item.register_forward_pre_hook(lambda module, args: read.append(args[0])):
            logits(net, data)
        return read.pop()

    assert_as_by_hand(
        make, lambda net, b: F.cross_entropy(logits(net, b), LABELS), features, [data], moved=with_moved("item")
    )


@pytest.mark.parametrize("predicted", ["item", "the graph"])
def test_a_heterogeneous_graph_has_delta_on_the_nodes_that_are_predicted(predicted):
    pyg = pytest.importorskip("torch_geometric.nn")

    def forward(net, data):
        h = net.conv(data.x_dict, data.edge_index_dict)
        return h["item"] if predicted == "item" else (h["item"] + h["user"]).mean(0, keepdim=True)

    data = graph()
    if predicted != "item":
        del data["item"].y
    sizes = dict(zip(data.edge_types, [(5, 6), (6, 5)], strict=True))
    make = joining(forward, conv=lambda: pyg.HeteroConv({kind: pyg.SAGEConv(size, 8) for kind, size in sizes.items()}))
    moved = with_moved("item") if predicted == "item" else with_moved("item", "user")
    assert_as_by_hand(make, lambda net, b: net(b).square().mean(), lambda net, b: net.phi(b), [data], moved=moved)


def detector():
    detection, ops = pytest.importorskip("torchvision.models.detection"), pytest.importorskip("torchvision.ops")
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Tanh())
    backbone.out_channels = 8
    return detection.FasterRCNN(
        backbone,
        min_size=32,
        max_size=64,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((12,),), ((1.0,),)),
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(32, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 2),
    )


def scenes():
    target = {"boxes": torch.tensor([[3.0, 5, 18, 25]]), "labels": torch.tensor([1])}
    return [([torch.rand(3, 32, 32), torch.rand(3, 32, 44)], [target, target])]


def of_losses(net, batch):
    return sum(net(*batch).values())


def test_a_detector_has_delta_on_its_images_and_its_backbone_as_the_features():
    def features(net, batch):
        with torch.random.fork_rng(devices=[]):
            return net.backbone(net.transform(batch[0])[0].tensors)

    moved = {"moved": lambda batch: ([shifted(x) for x in batch[0]], batch[1])}
    assert_as_by_hand(detector, of_losses, features, scenes(), with_shifted(), atol=2e-5, **moved)


def test_a_submodule_that_returns_an_image_list_has_delta_on_the_images_and_not_the_boxes():
    noise = Recorded(Isotropic(0.1))
    fit(Step(detector, of_losses), PMHCallback(noise, inject="net.transform"), data=batches(*scenes()))
    assert {x.shape for x in noise.rows} == {(2, 3, 32, 64)}


def test_the_monitor_measures_a_detector():
    module = Step(detector, None)
    module.validation_step = lambda batch: module.net(batch[0]) and None
    (logged,) = trainer(GeometryMonitor(Blur(1.0))).validate(module, batches(*scenes()), verbose=False)
    assert 0 < logged["val/drift"] < 4


def test_inputs_that_are_equally_likely_are_refused_and_either_way_out_works():
    make = joining(lambda net, left, right: net.a(left) + net.b(right), a=stack(6, 8), b=stack(6, 8))
    data = [(torch.randn(4, 6), torch.randn(4, 6), LABELS)]
    with pytest.raises(PMHError, match=r"equally likely .*: 'input:left', 'input:right'.*`inject`.*ByLayer"):
        fit(Step(make, of_logits), exact(), data=batches(*data))
    assert_as_by_hand(make, of_logits, phi, data, lambda: exact(inject="input:right"), moved=moving(1))
    both = ByLayer({"input:left": Transform(wobble), "input:right": Transform(wobble)})
    assert_as_by_hand(make, of_logits, phi, data, lambda: PMHCallback(both, **EXACT), moved=moving(0, 1))


TARGETS = {
    "masks": lambda: torch.randint(3, (4, 8, 8)),
    "smaller masks": lambda: {"seg": torch.randint(3, (4, 2, 2))},
    "unnamed smaller masks": lambda: torch.randint(3, (4, 6, 6)),
    "one-hot masks": lambda: torch.rand(4, 3, 8, 8).round(),
    "keypoints": lambda: torch.rand(4, 17, 2),
    "boxes": lambda: {"bbox": torch.rand(4, 4)},
    "padded boxes": lambda: torch.rand(4, 10, 4),
}


def with_targets(targets, nuisance):
    make = joining(lambda net, x: net.pool(x), pool=pooling())
    module = Step(make, lambda net, batch: net(batch[0]).square().mean())
    return fit(module, PMHCallback(nuisance, fraction=1), data=batches((torch.rand(4, 3, 8, 8), targets)), max_epochs=1)


def flipping():
    return Transform(pytest.importorskip("torchvision.transforms.v2").RandomHorizontalFlip(1))


@pytest.mark.parametrize("kind", TARGETS)
def test_a_nuisance_that_moves_pixels_is_refused_where_the_targets_have_places(kind):
    with pytest.raises(PMHError, match=f"moves pixels.*the targets are {kind.split()[-1]}"):
        with_targets(TARGETS[kind](), flipping())
    with_targets(TARGETS[kind](), Blur(1.0))


@pytest.mark.parametrize("beside", [LABELS, torch.rand(4, 4), torch.rand(4, 3, 8, 8)], ids=["class", "numbers", "view"])
def test_a_nuisance_may_move_pixels_where_the_targets_have_no_places(beside):
    with_targets(beside, flipping())


def test_the_other_images_of_a_list_are_not_taken_for_masks():
    module = Step(joining(lambda net, images: net.pool(padded(images)), pool=pooling()), of_logits)
    fit(module, PMHCallback(flipping(), fraction=1), data=batches((images(6, 6, 6), LABELS[:3])))


def test_moving_pixels_is_refused_for_a_detector_and_for_an_image_as_the_target():
    with pytest.raises(PMHError, match="the targets are boxes"):
        fit(Step(detector, of_losses), PMHCallback(flipping()), data=batches(*scenes()))
    denoiser = Step(
        lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 3, 1)), lambda net, b: F.mse_loss(net(b[0]), b[1])
    )
    with pytest.raises(PMHError, match="moves pixels"):
        fit(denoiser, PMHCallback(flipping()), data=batches((torch.rand(4, 3, 8, 8), torch.rand(4, 3, 8, 8))))
