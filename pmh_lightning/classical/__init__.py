"""Linear models that ignore a nuisance, as scikit-learn estimators."""

from pmh_lightning.classical.logistic import MatchedLogisticRegression
from pmh_lightning.classical.projection import NuisanceProjection
from pmh_lightning.classical.ridge import MatchedRidge

__all__ = ["MatchedLogisticRegression", "MatchedRidge", "NuisanceProjection"]
