"""How well the columns of `values/` find planted label errors, here on the table of digits.

python -m benchmarks.rankings
"""

import tempfile

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import gradmill


def report_order(values: pd.DataFrame) -> pd.Series:
    return values["loss"].rank(pct=True) + values["suggested_label"].notna()


def show_rankings(values: pd.DataFrame, flipped: np.ndarray) -> None:
    rankings = {"the report's order": report_order(values), **values[["loss", "self_influence"]]}
    for name, ranking in (rankings | {"lowest value": -values["value"]}).items():
        found = flipped[np.argsort(-ranking.to_numpy())[: flipped.sum()]].sum()
        print(f"{name}: {found} of {flipped.sum()} flips first, AUC {roc_auc_score(flipped, ranking):.3f}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        values = gradmill.value("digits_value", output=folder, device="cpu").values()
    show_rankings(values, (values["label"] != values["true_label"]).to_numpy())


if __name__ == "__main__":
    main()
