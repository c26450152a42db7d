"""Real architectures, unchanged and with the default encoder, input and layers, against a step written by hand."""

import copy
from contextlib import contextmanager

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pmh_lightning import GeometryMonitor, PMHCallback
from pmh_lightning.metrics.functional import drift
from pmh_lightning.nuisance import Isotropic, Transform
from tests.callbacks.oracle import step_by_hand
from tests.support import History, batches, exact, trainer, weights, wobble

LABELS = torch.tensor([0, 1, 2, 1])


class Case(L.LightningModule):
    """``loss(batch)`` is the user's step. The other two arguments say, for the oracle, where δ and φ should be.

    ``perturb`` is a function of the batch, or the name of the embedding. φ is the input of the module ``features``.
    """

    def __init__(self, model, loss, batch, perturb, features, mask=None, **options):
        super().__init__()
        self.model, self.loss, self.batch = model.train(), loss, batch
        self.perturb, self.features, self.mask, self.options = perturb, features, mask, options
        self.double()

    def training_step(self, batch):
        return self.loss(self.model, batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1)

    def by_hand(self, perturbed):
        batch, read = copy.deepcopy(self.batch), []
        hooks = [
            self.model.get_submodule(self.features).register_forward_pre_hook(
                lambda _, args: read.append(args[0].clone())
            )
        ]
        if perturbed and isinstance(self.perturb, str):
            embedding = self.model.get_submodule(self.perturb)
            hooks.append(embedding.register_forward_hook(lambda _, args, h: h + (wobble(h) - h).detach()))
        elif perturbed:
            batch = self.perturb(batch)
        with removing(hooks):
            loss = self.loss(self.model, batch)
        return loss, read[-1] if self.mask is None else read[-1] * self.mask[..., None]


@contextmanager
def removing(hooks):
    yield
    for hook in hooks:
        hook.remove()


def classifier(model, features, shape=(3, 32, 32)):
    batch = torch.randn(4, *shape, dtype=torch.float64), LABELS
    return Case(model, lambda m, b: F.cross_entropy(m(b[0]), b[1]), batch, lambda b: (wobble(b[0]), b[1]), features)


def torchvision_resnet():
    resnet = pytest.importorskip("torchvision.models.resnet")
    return classifier(resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=3), "fc")


def torchvision_stochastic_depth():
    models = pytest.importorskip("torchvision.models")
    blocks = [models.convnext.CNBlockConfig(8, 16, 2), models.convnext.CNBlockConfig(16, None, 2)]
    return classifier(
        models.ConvNeXt(blocks, stochastic_depth_prob=0.5, layer_scale=1.0, num_classes=3), "classifier.2"
    )


def torchvision_vit():
    model = pytest.importorskip("torchvision.models").VisionTransformer(32, 8, 2, 2, 16, 32, 0.1, 0.1, num_classes=3)
    return classifier(model, "heads.head")


def timm_cnn():
    return classifier(
        pytest.importorskip("timm").create_model("test_efficientnet", num_classes=3, drop_path_rate=0.3), "classifier"
    )


def timm_vit():
    model = pytest.importorskip("timm").create_model("test_vit", img_size=32, num_classes=3, drop_path_rate=0.3)
    return classifier(model, "head")


def text_batch(labels=None):
    transformers = pytest.importorskip("transformers")
    ids = torch.randint(1, 30, (4, 6))
    mask = (torch.arange(6) < torch.tensor([6, 4, 3, 5])[:, None]).long()
    labels = ids.masked_fill(mask == 0, -100) if labels is None else labels
    return transformers.BatchEncoding({"attention_mask": mask, "labels": labels, "input_ids": ids * mask})


def bert(dropout=0.1):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=30, num_labels=3, **sizes, **dropouts)
    )
    return Case(model, lambda m, b: m(**b).loss, text_batch(LABELS), "bert.embeddings.word_embeddings", "classifier")


def bert_without_dropout():
    return bert(dropout=0)


def bert_with_checkpointing():
    case = bert()
    case.model.gradient_checkpointing_enable()
    return case


def bert_with_reentrant_checkpointing():
    case = bert()
    case.model.gradient_checkpointing_enable({"use_reentrant": True})
    return case


def causal_lm():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=30, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    batch = text_batch()
    model = transformers.GPT2LMHeadModel(config)
    return Case(model, lambda m, b: m(**b).loss, batch, "transformer.wte", "lm_head", batch["attention_mask"])


def causal_lm_with_lora():
    peft, case = pytest.importorskip("peft"), causal_lm()
    config = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM", init_lora_weights=False)
    model, inner = peft.get_peft_model(case.model, config), "base_model.model."
    return Case(model, case.loss, case.batch, inner + case.perturb, inner + case.features, case.mask)


def graph(attribute="x", **options):
    pyg = pytest.importorskip("torch_geometric")

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = pyg.nn.GCNConv(7, 8), pyg.nn.BatchNorm(8)
            self.second, self.out = pyg.nn.SAGEConv(8, 8), nn.Linear(8, 3)

        def forward(self, data):
            data.x = self.norm(self.first(torch.cat([data.x, data.pos], 1), data.edge_index)).relu()
            return self.out(pyg.nn.global_mean_pool(self.second(data.x, data.edge_index), data.batch))

    def perturb(batch):
        batch[attribute] = wobble(batch[attribute])
        return batch

    graphs = [
        pyg.data.Data(torch.randn(n, 4).double(), torch.randint(n, (2, 9)), y=y[None], pos=torch.randn(n, 3).double())
        for n, y in zip((3, 5, 4, 6), LABELS, strict=True)
    ]
    batch = pyg.data.Batch.from_data_list(graphs)
    return Case(Network(), lambda m, b: F.cross_entropy(m(b), b.y), batch, perturb, "out", **options)


def graph_positions():
    return graph("pos", inject="input:pos")


def lstm(batch_first=True):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(5, 8, 2, dropout=0.3 * batch_first, batch_first=batch_first)
            self.out = nn.Linear(8, 3)

        def forward(self, x):
            return self.out(self.rnn(x)[1][0][-1])

    return classifier(Network(), "out", shape=(4, 5))  # as many steps as rows, so shapes alone cannot tell them apart


def lstm_with_time_first():
    return lstm(batch_first=False)


def torch_transformer():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.out = nn.Embedding(30, 8), nn.Linear(8, 30)
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

        def forward(self, ids, ignored):
            return self.out(self.encoder(self.embed(ids), src_key_padding_mask=ignored))

    ids, padded = torch.randint(30, (4, 6)), torch.arange(6) >= torch.tensor([6, 4, 3, 5])[:, None]
    return Case(Network(), lambda m, b: F.cross_entropy(m(*b).mT, b[0]), (ids, padded), "embed", "out", ~padded)


def unet():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.top, self.bottom, self.join = (
                nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(inplace=True))
                for a, b in ((3, 4), (4, 8), (8, 4))
            )
            self.up, self.out = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(4, 3, 1)

        def forward(self, x):
            top = self.top(x)
            return self.out(self.join(torch.cat([top, self.up(self.bottom(F.max_pool2d(top, 2)))], 1)))

    case = classifier(Network(), "out", shape=(3, 8, 8))
    case.batch = case.batch[0], torch.randint(3, (4, 8, 8))
    return case


CASES = [
    torchvision_resnet, torchvision_stochastic_depth, torchvision_vit, timm_cnn, timm_vit,
    bert, bert_without_dropout, bert_with_checkpointing, bert_with_reentrant_checkpointing,
    causal_lm, causal_lm_with_lora,
    graph, graph_positions, lstm, lstm_with_time_first, torch_transformer, unet,
]  # fmt: skip


class SameDropout(L.Callback):
    def on_train_batch_start(self, *args):
        torch.manual_seed(7)


def fit_one_step(case, *callbacks):
    trainer(SameDropout(), *callbacks, max_steps=1).fit(case, batches(copy.deepcopy(case.batch)))


@pytest.mark.parametrize("scheme", ["mixed", "paired"])
@pytest.mark.parametrize("make", CASES)
def test_a_step_equals_one_written_by_hand(make, scheme):
    case = make()
    expected, unpenalised = (step_by_hand(case, scheme, Case.by_hand, weight) for weight in (0.7, 0))
    fit_one_step(case, exact(scheme, **case.options))
    torch.testing.assert_close(case.state_dict(), expected.state_dict(), rtol=0, atol=1e-8)
    assert (weights(case) - weights(unpenalised)).abs().max() > 1e-6


@pytest.mark.parametrize("make", CASES)
def test_at_the_default_fraction_the_penalty_is_zero_without_noise(make):
    case, history = make(), History()
    fit_one_step(case, PMHCallback(Isotropic(0), **case.options), history)
    assert history["penalty"][0] < 1e-20


@pytest.mark.parametrize("make", CASES)
def test_the_monitor_measures_the_same_features(make):
    case = make().eval()
    expected = drift(case.by_hand(False)[1], case.by_hand(True)[1]).item()
    monitor = GeometryMonitor(Transform(wobble), **case.options)
    (logged,) = trainer(monitor).validate(case, batches(copy.deepcopy(case.batch)), verbose=False)
    assert logged["val/drift"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("scheme", ["mixed", "paired"])
def test_a_layer_inside_a_gradient_checkpoint_can_be_read(scheme):
    def train(make):
        torch.manual_seed(0)
        case = make()
        fit_one_step(case, exact(scheme, layers="model.bert.encoder.layer.*.attention.output"))
        return weights(case)

    torch.testing.assert_close(train(bert_with_checkpointing), train(bert))


def test_more_padding_does_not_change_the_penalty_on_a_bare_encoders_output():
    def penalty(extra):
        torch.manual_seed(0)
        full = bert(dropout=0)
        batch = {name: F.pad(full.batch[name], (0, extra)) for name in ("input_ids", "attention_mask")}
        case, history = Case(full.model.bert, None, batch, None, None), History()
        case.head = full.model.classifier
        case.loss = lambda m, b: F.cross_entropy(case.head(m(**b).last_hidden_state[:, 0]), LABELS)
        fit_one_step(case, exact(fraction=0.5, normalize=True), history)
        return history["penalty"][0]

    assert penalty(5) == pytest.approx(penalty(0), rel=1e-9)
