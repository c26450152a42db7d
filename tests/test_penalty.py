import pytest
import torch

from pmh_lightning.penalty import capped, drift_penalty


def test_a_binding_cap_scales_the_gradient_and_keeps_its_direction():
    w = torch.tensor([3.0, 4.0], requires_grad=True)
    value = capped(w.square().sum(), torch.tensor(-10.0), cap=0.5)
    value.backward()
    assert value.item() == pytest.approx(5)
    assert w.grad.tolist() == pytest.approx([6 / 5, 8 / 5])


@pytest.mark.parametrize(("penalty", "loss"), [(1.0, 10.0), (0.0, 10.0), (0.0, 0.0)])
def test_a_cap_that_does_not_bind_changes_nothing(penalty, loss):
    assert capped(torch.tensor(penalty), torch.tensor(loss), cap=0.5) == penalty


def test_small_movements_survive_half_precision():
    clean = torch.zeros(2, 4, dtype=torch.float16)
    assert drift_penalty(clean, clean + 1e-4, normalize=False).item() == pytest.approx(4e-8, rel=1e-2)
