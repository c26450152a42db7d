"""Nuisances estimated from data, and the preflight that says whether to trust them."""

from pmh_lightning.estimate.allocation import allocate
from pmh_lightning.estimate.attack import PGD, from_attacks
from pmh_lightning.estimate.checks import preflight
from pmh_lightning.estimate.domains import from_class_moves, from_domain_gram, from_domains, from_environments
from pmh_lightning.estimate.estimated import Estimated
from pmh_lightning.estimate.noise import from_noise
from pmh_lightning.estimate.outlook import Check, Outlook, Spectrum
from pmh_lightning.estimate.pairs import from_augmentation, from_pairs, from_rewrites, from_sequences
from pmh_lightning.estimate.resizing import resized
from pmh_lightning.estimate.scatter import from_class_scatter, from_coordinates, from_tokens
from pmh_lightning.estimate.signal import signal_subspace

__all__ = [
    "PGD",
    "Check",
    "Estimated",
    "Outlook",
    "Spectrum",
    "allocate",
    "from_attacks",
    "from_augmentation",
    "from_class_moves",
    "from_class_scatter",
    "from_coordinates",
    "from_domain_gram",
    "from_domains",
    "from_environments",
    "from_noise",
    "from_pairs",
    "from_rewrites",
    "from_sequences",
    "from_tokens",
    "preflight",
    "resized",
    "signal_subspace",
]
