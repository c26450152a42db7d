"""Linear models of the IDRC 2002 tablets, trained on the first instrument and scored on both."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline

from pmh_lightning.classical import MatchedRidge, NuisanceProjection


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Holds Pharma_Instrument1.csv.gz, and the second's.")
    parser.add_argument("--all_columns", action="store_true", help="Read each tablet's weight and hardness too.")
    given = parser.parse_args()
    folder, columns = given.data, r"^\d+$" + "|^weight$|^hardness$" * given.all_columns
    tables = [pd.read_csv(folder / f"Pharma_Instrument{number}.csv.gz") for number in (1, 2)]
    first, second = (table.filter(regex=columns).to_numpy() for table in tables)
    train, paired, test = (tables[0].SampleType.eq(name).to_numpy() for name in ("Train", "Validate", "Test"))
    y, pairs, alphas = tables[0].assay.to_numpy(), (first[paired], second[paired]), np.logspace(-6, 3, 37)
    folds = KFold(5, shuffle=True, random_state=0)
    pls = GridSearchCV(
        PLSRegression(scale=False), {"n_components": range(1, 16)}, scoring="neg_mean_squared_error", cv=folds
    )
    projected = make_pipeline(NuisanceProjection(), RidgeCV(alphas))
    models = {
        "PLS": (pls, {}),
        "ridge": (RidgeCV(alphas), {}),
        "`NuisanceProjection()`, then ridge": (projected, {"nuisanceprojection__pairs": pairs}),
        "`MatchedRidge(noise_power=0)`": (MatchedRidge(noise_power=0), {"pairs": pairs}),
        "`MatchedRidge(weight=0)`": (MatchedRidge(weight=0), {"pairs": pairs}),
        "`MatchedRidge()`": (MatchedRidge(), {"pairs": pairs}),
    }
    print("| model | first instrument | second instrument |\n|---|---:|---:|")
    for name, (model, options) in models.items():
        model.fit(first[train], y[train], **options)
        errors = (np.sqrt(np.mean((model.predict(side[test]) - y[test]) ** 2)) for side in (first, second))
        print("| {} | {:.2f} | {:.2f} |".format(name, *errors))


if __name__ == "__main__":
    main()
