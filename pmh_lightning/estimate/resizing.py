import copy

from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.estimate.estimated import Estimated
from pmh_lightning.estimate.sketch import require_rank
from pmh_lightning.nuisance import Nuisance, Subspace
from pmh_lightning.nuisance.base import innermost, map_innermost, require_nuisance
from pmh_lightning.nuisance.scaled import scaled


def resized(nuisance: Nuisance, sigma: float = 1.0, rank: int | None = None) -> Nuisance:
    """Make a copy of a nuisance with another strength or rank, as a study's search does.

    Args:
        nuisance: The nuisance to start from. It is left unchanged.
        sigma: The factor that each δ is multiplied by, before any clamping.
        rank: The largest number of directions that a subspace keeps, strongest first. An ``Estimated`` is made at this
            rank or, with a warning, at the highest that its data gives. By default the rank stays.

    Returns:
        The resized nuisance.

    Raises:
        PMHError: If ``sigma`` is not positive, or if ``rank`` is given for a nuisance that has no subspace.

    Example:
        >>> from pmh_lightning.nuisance import Isotropic
        >>> resized(Isotropic(0.1), sigma=2)
        Isotropic(sigma=0.2)
    """
    require_nuisance("nuisance", nuisance)
    require_number("sigma", sigma, positive=True)
    require_rank(rank)
    if rank is not None and highest_rank(nuisance) is None:
        raise PMHError(f"`rank`: {nuisance!r} has no subspace to cut. Leave `rank` out.")

    def change(part: Nuisance) -> Nuisance:
        if isinstance(part, Estimated):
            part = copy.copy(part)
            part._sigma *= sigma
            if rank is not None and part.method != "noise":
                part.rank, part._takes_lower_rank = rank, True
            return part
        if isinstance(part, Subspace) and rank is not None and rank < len(part.basis):
            kept = (part.sigma * part.basis.flatten(1).norm(dim=1)).argsort(descending=True, stable=True)[:rank]
            part = Subspace(part.basis[kept], part.sigma[kept])
        return part if sigma == 1 else scaled(part, sigma)

    return map_innermost(nuisance, change)


def highest_rank(nuisance: Nuisance) -> float | None:
    """Above which ``resized`` changes nothing; infinite for an estimate that is yet to be made; None with no rank."""
    ranks = [
        len(part.basis) if isinstance(part, Subspace) else float("inf")
        for part in innermost(nuisance)
        if isinstance(part, Subspace) or (isinstance(part, Estimated) and part.method != "noise")
    ]
    return max(ranks, default=None)
