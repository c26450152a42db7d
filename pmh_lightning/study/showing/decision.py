"""For the person who decides: which model to use, what it gains, how sure that is, and the class shares."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from pmh_lightning._storage.files import side_tensors
from pmh_lightning.domains.card import DataCard
from pmh_lightning.report.page import Card
from pmh_lightning.report.tables import Table, number
from pmh_lightning.study.judging.agreement import agreement, predictions_in
from pmh_lightning.study.judging.recommendation import Recommendation
from pmh_lightning.study.judging.rows import ROWS_FILE
from pmh_lightning.study.judging.statistics import CONFIDENCE, Interval, interval, paired_difference
from pmh_lightning.study.result import Job, StudyResult

_MOST_CLASSES_SHOWN = 10
_MOST_CLASSES_ESTIMATED = 1000
#: A model that predicts this many times a class's share in the source, and over half the samples, may have collapsed.
_SUSPICIOUS = 2


@dataclass(frozen=True)
class Decision:
    cards: list[Card]
    shares: Table | None = None
    note: str = ""


def decision_of(result: StudyResult, folder: Path) -> Decision:
    chosen = result.recommendation
    if chosen is None:
        reason = (
            "The study has no scores on validation data, and the test data must not choose a model. Give validation "
            "data, or pass `--arm` to `pmh export`."
        )
        return Decision([Card("Which model", "No model is recommended", reason)])
    cards = [which_model(result, chosen), *_gain(result, chosen, folder), Card("What to do next", "", chosen.next_step)]
    card = DataCard.load(folder)
    return (
        Decision(cards) if card is None or card.classes is None else _with_shares(cards, result, chosen, card, folder)
    )


def which_model(result: StudyResult, chosen: Recommendation) -> Card:
    seed = "" if chosen.arm in result._seedless else f", seed {chosen.seed}"
    finding = next((run.finding for run in result.runs if run.arm == result._trusted), "")
    sentences = [f"It is {result._record(chosen.arm).description}.", finding, chosen.reason]
    scores = {arm: result._rule.gain(found.mean) for arm, found in result.means("shifted").items() if found}
    constant_wins = "constant" in scores and len(scores) > 1 and scores["constant"] >= max(scores.values())
    if constant_wins:
        sentences.append("No model beats the constant guess on the test samples.")
    headline, is_bad = f"Use {result._called(chosen.arm)}{seed}", constant_wins or chosen.arm == "constant"
    return Card("Which model", headline, " ".join(filter(None, sentences)), "bad" if is_bad else "neutral")


def _gain(result: StudyResult, chosen: Recommendation, folder: Path) -> list[Card]:
    plain = result._plain_beside(chosen.arm)
    is_like_source = any(run.is_like_source for run in result.runs if run.arm == result._trusted)
    if result.is_simulated and not is_like_source:
        return _gain_without_labels(result, chosen, plain, folder)
    metric, where = ("clean", "the source's") if result.is_simulated else ("shifted", "the shifted")
    samples = f"{where} {'validation' if result.settings.get('split') == 'val' else 'test'} samples"
    own = result.means(metric)[chosen.arm]
    text = f"On {samples} its {result.score} is {own.as_spread() if own else 'not known'}"
    change = None if plain in (None, chosen.arm) else _difference(result, metric, chosen.arm, str(plain))
    if change is None or plain is None:
        headline = "None: it is the plain model" if plain == chosen.arm else "No plain model was run"
        how_sure = (
            f"The interval has {CONFIDENCE:.0%} confidence." if own and own.is_bounded else "One seed cannot tell."
        )
        return [Card("Expected gain", headline, f"{text}."), Card("How sure", "Measured", how_sure)]
    text += f", against {number(result.means(metric)[plain].mean)} for {result._record(plain).description}."  # type: ignore[union-attr]
    gain = change if result.higher_is_better else -change
    if not gain.is_bounded:
        sure = Card("How sure", "One seed cannot tell", "Run three seeds or more for an interval.")
    else:
        headline = "A real gain" if gain.low > 0 else "A real loss" if gain.high < 0 else "It may be chance"
        headline = "The same answers" if gain.low == gain.high == 0 else headline
        span = (
            f"With {CONFIDENCE:.0%} confidence, the change is from {number(change.low, '+')} to "
            f"{number(change.high, '+')}."
        )
        sure = Card("How sure", headline, span, "good" if gain.low > 0 else "bad" if gain.high < 0 else "neutral")
    return [Card("Expected gain", f"{number(change.mean, '+')} in {result.score}", text), sure]


def _difference(result: StudyResult, metric: str, arm: str, plain: str) -> Interval | None:
    values, error = result.values(metric), result.row_errors.get(metric, {}).get(f"{plain}-{arm}")
    if not values[arm] or not values[plain]:
        return None
    if {arm, plain} <= result._seedless:
        return interval([values[arm][0] - values[plain][0]], error, has_seeds=False)
    seeds = values[plain if arm in result._seedless else arm]
    first, second = (dict.fromkeys(seeds, values[a][0]) if a in result._seedless else values[a] for a in (arm, plain))
    return paired_difference(first, second, error, result.folds)


def _gain_without_labels(result: StudyResult, chosen: Recommendation, plain: str | None, folder: Path) -> list[Card]:
    """A model can gain or lose only where it answers otherwise than the plain one."""
    sure = "The deployment has no labels, so no score on it is known."
    predictions = predictions_in(result, folder)
    own = predictions.get((chosen.arm, chosen.seed))
    others = [found for (arm, _), found in predictions.items() if arm == plain]
    if plain == chosen.arm:
        headline, text = "None: it is the plain model", "Nothing shows that another would do better."
    elif own is None or plain is None or not others or own.is_floating_point():
        headline, text = "Not known", "Only labels from the deployment can measure it."
    else:
        changed, worth = 100 * (1 - agreement(own, others)), result._record(chosen.arm).gain_a_change
        text = (
            f"For {changed:.0f}% of the deployment's samples it answers otherwise than "
            f"{result._record(plain).description}."
        )
        headline = f"At most {changed:.0f} points of accuracy, either way"
        if worth is not None:
            low, middle, high = (changed * share for share in worth)
            headline = f"About {middle:+.0f} points of accuracy"
            sure += (
                f" On our benchmark, so many changed answers gave {low:+.0f} to {high:+.0f} points in four cases "
                "of five."
            )
    return [Card("Expected gain", headline, text), Card("How sure", "Not measured", sure)]


def _with_shares(
    cards: list[Card], result: StudyResult, chosen: Recommendation, card: DataCard, folder: Path
) -> Decision:
    classes, predicted = card.classes or [], predictions_in(result, folder).get((chosen.arm, chosen.seed))
    if predicted is None:
        return Decision(cards)
    counts = np.array([card.shift["class_counts"][name] for name in classes], dtype=float)
    columns = {"in the source": counts[:, 0] / counts[:, 0].sum()}
    answered = np.bincount(predicted.numpy(), minlength=len(classes)) / len(predicted)
    estimated, note = _estimated_shares(result, chosen, counts[:, 1], answered, folder)
    if estimated is not None:
        columns["estimated in the deployment"] = estimated
    columns["predicted by the model"] = answered
    largest = int(answered.argmax())
    if not counts[:, 1].any() and answered[largest] > max(0.5, _SUSPICIOUS * columns["in the source"][largest]):
        note += (
            f" The model calls {answered[largest]:.0%} of the samples {classes[largest]!r}. Check that this can "
            "be true."
        )
    shown = sorted(np.argsort(-np.max(list(columns.values()), axis=0), kind="stable")[:_MOST_CLASSES_SHOWN])
    rows = [[classes[index], *(f"{shares[index]:.0%}" for shares in columns.values())] for index in shown]
    title = "class shares" if len(shown) == len(classes) else f"the {len(shown)} largest of {len(classes):,} classes"
    return Decision(cards, Table("decision_shares", [title, *columns], rows), note.strip())


def _estimated_shares(
    result: StudyResult, chosen: Recommendation, labelled: np.ndarray, answered: np.ndarray, folder: Path
) -> tuple[np.ndarray | None, str]:
    """By an arm that estimates them, by the labels, or by the model's mistakes on the source (Lipton et al., 2018)."""
    run = next((run for run in result.runs if run.arm == result._trusted and run.shares), None)
    if labelled.sum() > 0 and not result.is_simulated and (run is None or labelled.sum() >= 20 * len(labelled)):
        return labelled / labelled.sum(), "The estimate counts the deployment's labels."
    if run is not None:
        return np.array(run.shares), "A shift of the inputs makes the estimate less sure."
    if result._record(chosen.arm).adapts:  # its mistakes on the source say nothing of those in the deployment
        return None, ""
    stored = side_tensors(Job(chosen.arm, chosen.seed).folder_in(folder) / ROWS_FILE)
    if "clean/labels" not in stored or len(answered) > _MOST_CLASSES_ESTIMATED:
        return None, ""
    from sklearn.metrics import confusion_matrix  # slow to import

    mistakes = confusion_matrix(
        stored["clean/labels"], stored["clean/predicted"], labels=range(len(answered)), normalize="true"
    )
    shares = nnls(mistakes.T, answered)[0]
    note = (
        "The estimate corrects the predicted shares for the model's mistakes on the source, so a shift can mislead it."
    )
    return (shares / shares.sum(), note) if shares.any() else (None, "")
