"""Every loop trains to the same weights, with dropout, accumulation and resuming, under the default settings."""

import itertools

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from pmh_lightning import PMH, PMHCallback
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance import Isotropic
from tests.support import ByHand, Net, assert_same_training, batches, exact, fit, loader, rows, trainer, weights

transformers = pytest.importorskip("transformers")
PMHTrainerCallback = pytest.importorskip("pmh_lightning.integrations.huggingface").PMHTrainerCallback

NOISE, RATE, BATCH, ACCUMULATE, EPOCHS, STEPS_AN_EPOCH = Isotropic(0.02), 0.5, 4, 2, 2, 6
STEPS = EPOCHS * STEPS_AN_EPOCH


def distilbert():
    torch.manual_seed(1)
    config = transformers.DistilBertConfig(vocab_size=30, dim=16, n_layers=1, n_heads=2, hidden_dim=16, dropout=0.2)
    return transformers.DistilBertForSequenceClassification(config).train()


def sentences():
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1, 30, (BATCH * ACCUMULATE * STEPS_AN_EPOCH, 7), generator=generator)
    masks = (torch.arange(7) < torch.randint(3, 8, (len(ids), 1), generator=generator)).long()
    return [{"input_ids": x, "attention_mask": mask, "labels": x[0] % 2} for x, mask in zip(ids, masks, strict=True)]


def task_loss(model, batch):
    """Each loop draws its own random numbers between steps, so the batch decides the dropout masks."""
    torch.manual_seed(int(batch["input_ids"].sum()))
    return model(**batch).loss


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = distilbert()

    def training_step(self, batch):
        return task_loss(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


def in_lightning(resumes, settings):
    def run(epochs, **options):
        module, callback = Module(), PMHCallback(NOISE, **settings)
        fitting = trainer(callback, max_epochs=EPOCHS, accumulate_grad_batches=ACCUMULATE)
        fitting.callbacks.append(L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=stopping_after(epochs)))
        fitting.fit(module, DataLoader(sentences(), BATCH), **options)
        fitting.save_checkpoint("last.ckpt")
        return module.model

    def stopping_after(epochs):
        return lambda fitting, module: setattr(fitting, "should_stop", fitting.current_epoch + 1 == epochs)

    if resumes:
        run(1)
    return run(EPOCHS, ckpt_path="last.ckpt" if resumes else None)


def in_own_loop(resumes, settings, fabric=None):
    def run(epochs):
        model = distilbert()
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        model, optimizer = fabric.setup(model, optimizer) if fabric else (model, optimizer)
        pmh = PMH(model, NOISE, steps=STEPS, accumulate=ACCUMULATE, **settings)
        if epochs[0]:
            stored = torch.load("last.pt", weights_only=True)
            model.load_state_dict(stored["model"])
            pmh.load_state_dict(stored["pmh"])
        for epoch in epochs:
            for index, batch in enumerate(DataLoader(sentences(), BATCH), 1):
                loss = pmh.loss(lambda batch: task_loss(model, batch), batch, epoch=epoch) / ACCUMULATE
                fabric.backward(loss) if fabric else loss.backward()
                if index % ACCUMULATE == 0:
                    optimizer.step()
                    optimizer.zero_grad()
        torch.save({"model": model.state_dict(), "pmh": pmh.state_dict()}, "last.pt")
        return model

    if resumes:
        run([0])
    return run([1] if resumes else [0, 1])


def in_fabric(resumes, settings):
    return in_own_loop(resumes, settings, L.Fabric(accelerator="cpu"))


class InOrder(transformers.Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(DataLoader(self.train_dataset, BATCH))

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        """A loss that is given the count of the whole step's samples is expected to divide by it."""
        loss = task_loss(model, inputs) * (1 if num_items_in_batch is None else BATCH / num_items_in_batch)
        return (loss, {"logits": torch.zeros(BATCH)}) if return_outputs else loss


def hugging_face_trainer(settings, kind=InOrder, **options):
    options = {"eval_strategy": "epoch", "save_steps": 4, "logging_steps": 4, "disable_tqdm": True} | options
    options |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = transformers.TrainingArguments(
        "runs", num_train_epochs=EPOCHS, gradient_accumulation_steps=ACCUMULATE, use_cpu=True, **options
    )
    found = kind(distilbert(), arguments, train_dataset=sentences(), eval_dataset=sentences()[:BATCH])
    found.add_callback(PMHTrainerCallback(found, NOISE, **settings))
    return found


def in_hugging_face(resumes, settings, divides=True):
    for checkpoint in [None, "runs/checkpoint-4"] if resumes else [None]:  # in the middle of an epoch
        fitting = hugging_face_trainer(settings)
        fitting.model_accepts_loss_kwargs = divides
        fitting.train(resume_from_checkpoint=checkpoint)
    return fitting.model


def in_hugging_face_with_a_mean_loss(resumes, settings):
    return in_hugging_face(resumes, settings, divides=False)


SETTINGS = {"defaults": {"seed": 0}, "a fixed weight": {"seed": 0, "weight": 2.0}}
_EXPECTED = {}


def uninterrupted(name):
    if name not in _EXPECTED:
        _EXPECTED[name] = in_lightning(False, SETTINGS[name])
        without = in_lightning(False, SETTINGS[name] | {"arm": "augment"})
        assert (weights(_EXPECTED[name]) - weights(without)).abs().max() > 1e-3
    return _EXPECTED[name]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    "loop", [in_lightning, in_own_loop, in_fabric, in_hugging_face, in_hugging_face_with_a_mean_loss]
)
def test_every_loop_resumes_to_the_weights_of_an_uninterrupted_lightning_run(loop, settings):
    assert_same_training(loop(True, SETTINGS[settings]), uninterrupted(settings), atol=1e-5)


def train(model, pmh, backward=torch.Tensor.backward):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch, batch in itertools.product(range(2), loader()):
        optimizer.zero_grad()
        backward(pmh.loss(lambda batch: F.cross_entropy(model(batch[0]), batch[1]), batch, epoch=epoch))
        optimizer.step()
    return model


@pytest.mark.parametrize("scheme", ["mixed", "paired"])
def test_an_own_loop_trains_as_the_penalty_written_by_hand(scheme):
    model, arguments = Net(), vars(exact(scheme))
    pmh = PMH(model, steps=8, **{name: value for name, value in arguments.items() if name[0] != "_"})
    assert_same_training(train(model, pmh), fit(ByHand(scheme)))


def test_dropout_alone_gives_no_penalty():
    model = distilbert()
    pmh = PMH(model, Isotropic(0), steps=None)
    pmh.loss(lambda batch: model(**batch).loss, next(iter(DataLoader(sentences(), 8))))
    assert pmh.metrics["pmh/penalty"] == 0


def test_fabrics_mixed_precision_trains_as_the_trainers():
    fabric = L.Fabric(accelerator="cpu", precision="bf16-mixed")
    model = fabric.setup_module(Net())
    train(model, PMH(model, Isotropic(0.5), steps=8, seed=0, weight=1.0), fabric.backward)
    as_fabric_casts = batches(*[(x.bfloat16(), y) for x, y in loader()])
    expected = fit(Net(), PMHCallback(Isotropic(0.5), seed=0, weight=1.0), data=as_fabric_casts, precision="bf16-mixed")
    assert_same_training(model, expected, atol=1e-3)


def test_an_own_loop_estimates_from_its_loader_as_the_callback_does():
    nuisance = Estimated("pairs", source=rows()[0], target=rows()[0] + rows(seed=1)[0][:, :1], rank=1)
    model, callback = Net(), PMHCallback(nuisance, arm="signal", seed=0)
    pmh = PMH(model, nuisance, steps=8, loader=loader(), arm="signal", seed=0)
    expected = fit(Net(), callback)
    train(model, pmh)
    torch.testing.assert_close(pmh.estimate.basis, callback.estimate.basis)
    assert_same_training(model, expected, atol=1e-5)


@pytest.mark.parametrize("sets_up_both", [True, False])
def test_fabric_refuses_the_callback_and_names_the_way(sets_up_both):
    fabric, model = L.Fabric(accelerator="cpu", callbacks=[PMHCallback(NOISE)]), nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(PMHError, match=r"callback of Fabric.*pmh_lightning\.PMH\("):
        fabric.setup(model, optimizer) if sets_up_both else fabric.setup_optimizers(optimizer).step()


def test_mistakes_in_an_own_loop_are_named():
    model, batch = Net(), rows()
    with pytest.raises(PMHError, match="Did you mean 'layers'"):
        PMH(model, NOISE, steps=4, layer="backbone")
    with pytest.raises(PMHError, match="DataParallel"):
        PMH(nn.DataParallel(model), NOISE, steps=4)
    with pytest.raises(PMHError, match="returned a tuple"):
        PMH(model, NOISE, steps=4).loss(lambda batch: (model(batch[0]).sum(), 1), batch)
    with pytest.raises(PMHError, match="`compute_loss` passes tensors to no submodule"):
        PMH(Net(), NOISE, steps=4).loss(lambda batch: model(batch[0]).sum(), batch)
    with pytest.warns(PMHWarning, match="exactly zero"):
        train(model, PMH(model, Isotropic(0), steps=8, fraction=1, weight=1.0))


def test_the_hugging_face_trainer_logs_the_penalty_with_its_own_loss_and_is_left_unpatched():
    fitting = hugging_face_trainer({}, transformers.Trainer, label_smoothing_factor=0.1, per_device_train_batch_size=4)
    fitting.train()
    logged = [entry for entry in fitting.state.log_history if "loss" in entry]
    assert len(logged) == 3
    assert all(entry["pmh/penalty"] > 0 and entry["pmh/weight"] > 0 for entry in logged)
    assert not {"compute_loss", "log"} & set(vars(fitting))


def test_a_hugging_face_trainer_that_computes_its_loss_elsewhere_is_refused():
    class Elsewhere(InOrder):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return model(**inputs).loss.detach()

    with pytest.raises(PMHError, match="without calling `compute_loss`"):
        hugging_face_trainer({}, Elsewhere).train()
