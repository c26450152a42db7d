import pytest
import torch
from torch import nn

from pmh_lightning.errors import PMHError
from pmh_lightning.metrics import JacobianAnisotropy, JacobianNorm, functional


def encoder_and_jacobians(width):
    encoder, x = nn.Sequential(nn.Flatten(), nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, width)), torch.randn(200, 2, 3)
    return encoder, x, torch.func.vmap(torch.func.jacrev(lambda row: encoder(row[None])[0]))(x).flatten(2).detach()


@pytest.mark.parametrize(("width", "tolerance"), [(5, 1e-5), (40, 0.03)])
def test_norm_and_anisotropy_match_the_whole_jacobian_even_in_inference_mode(width, tolerance):
    encoder, x, jacobians = encoder_and_jacobians(width)
    squares = torch.linalg.svdvals(jacobians).square()
    norm, anisotropy = JacobianNorm(), JacobianAnisotropy()
    with torch.inference_mode():
        for batch in x.clone().split(64):
            norm.update(encoder, batch)
            anisotropy.update(encoder, batch)
    assert norm.compute().item() == pytest.approx(squares.sum(1).mean().sqrt().item(), rel=tolerance)
    assert anisotropy.compute().item() == pytest.approx((squares[:, 0].sum() / squares.sum()).item(), rel=tolerance)
    assert norm.compute().item() == pytest.approx(functional.jacobian_norm(encoder, x).item(), rel=1e-5)
    assert anisotropy.compute().item() == pytest.approx(functional.jacobian_anisotropy(encoder, x).item(), rel=1e-4)
    assert all(parameter.grad is None for parameter in encoder.parameters())


def test_inputs_or_features_without_a_derivative_are_refused():
    with pytest.raises(PMHError, match="embeddings"):
        functional.jacobian_norm(nn.Embedding(3, 2), torch.zeros(2, 2, dtype=torch.int64))
    with pytest.raises(PMHError, match="must have a gradient"):
        functional.jacobian_norm(torch.Tensor.detach, torch.zeros(2, 2))
