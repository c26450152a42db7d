from typing import Any

from pmh_lightning.errors import PMHError, require_count, require_number


class OnOneFold:
    """For a DataModule that takes a ``fold``. It refuses a checkpoint that was trained on what it would test on."""

    def _choose_fold(self, fold: int | None, folds: int) -> None:
        if fold is not None:
            require_number("fold", fold, at_most=folds - 1)
            require_count("fold", fold, least=0)
        self._fold = fold

    def state_dict(self) -> dict[str, Any]:
        return {"fold": self._fold}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        fold = state_dict["fold"]
        if fold != self._fold:
            advice = "Leave it out, as in" if fold is None else f"Pass {fold}, which is the fold of"
            raise PMHError(f"`data.fold`: the checkpoint has seen some of these test samples. {advice} its training.")
