"""The study, which trains PMH and its alternatives on several seeds and says whether PMH helped."""

from pmh_lightning.study.exporting import export
from pmh_lightning.study.judging.recommendation import Recommendation
from pmh_lightning.study.judging.statistics import Interval
from pmh_lightning.study.judging.verdict import Verdict
from pmh_lightning.study.result import ArmRecord, Run, StudyResult
from pmh_lightning.study.running.runner import study
from pmh_lightning.study.tuning import Trial, Tuning

__all__ = [
    "ArmRecord",
    "Interval",
    "Recommendation",
    "Run",
    "StudyResult",
    "Trial",
    "Tuning",
    "Verdict",
    "export",
    "study",
]
