"""Reads a finished folder of scores."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from gradmill import uris
from gradmill.errors import Refusal
from gradmill.store.manifest import FORMAT, MANIFEST
from gradmill.valuation.folder import DUPLICATES, NEIGHBORS, REPORT, SCORES, TOTALS, VALUES, ScoresFolder
from gradmill.valuation.history.versions import History

if TYPE_CHECKING:
    import pandas as pd


def open_scores(path: uris.Location) -> "Scores":
    """The scores in a folder that `score` or `value` wrote; of a history, the newest that met its expectations."""
    folder = ScoresFolder(path)
    if not folder.exists(MANIFEST):
        folder = ScoresFolder(uris.join(History(path).current_path(), SCORES))
    if _holds_gradients(folder):
        raise Refusal(f"{folder} holds gradients, and no scores yet. Run `gradmill score train={folder}` first.")
    manifest = folder.load_manifest()
    if manifest is None or not manifest["finished"]:
        raise Refusal(f"{ScoresFolder(path)} holds no finished scores. Run `gradmill value` or `score` to its end.")
    return Scores(folder, manifest)


def _holds_gradients(folder: ScoresFolder) -> bool:
    with suppress(ValueError, AttributeError):  # `load_manifest` says what else is wrong
        return json.loads(folder.read(MANIFEST) or b"{}").get("format") == FORMAT
    return False


def left_out(manifest: dict[str, Any]) -> list[str]:
    """Sentences about the rows that have no score."""
    counts = {"training rows": manifest["rows_left_out"], "queries": manifest["queries_left_out"]}
    return [
        f"{n:,} of the {rows} could not be read or computed, and were not scored." for rows, n in counts.items() if n
    ]


@dataclass
class Scores:
    folder: ScoresFolder
    manifest: dict[str, Any]

    def values(self) -> "pd.DataFrame":
        """One row for each training sample."""
        return self._frame(VALUES, "the same settings again")

    def neighbors(self) -> "pd.DataFrame":
        """Each query's most helpful and most harmful samples."""
        return self._frame(NEIGHBORS, "a query, and a top_k above 0")

    def totals(self) -> "pd.DataFrame":
        """The values summed by the columns of `sum_by`."""
        return self._frame(TOTALS, "sum_by")

    def duplicates(self) -> "pd.DataFrame":
        """The pairs of samples that are nearly the same, the closest first."""
        return self._frame(DUPLICATES, "duplicates=true")

    def summary(self) -> str:
        manifest, path = self.manifest, str(self.folder)
        against = f" against {manifest['queries']:,} queries" if manifest["queries"] else ""
        damping = "" if manifest["damping"] is None else f", damping {manifest['damping']:g}"
        lines = [f"Scored {manifest['rows']:,} samples{against} (method {manifest['method']}{damping})."]
        lines += left_out(manifest)
        lines.append(f"Report: {uris.join(path, REPORT)}")
        table = uris.join(path, VALUES)
        lines.append(f'Every sample: pandas.read_parquet("{table}")')
        return "\n".join(lines)

    def _frame(self, table: str, needs: str) -> "pd.DataFrame":
        if not (parts := list(self.folder.read_table(table))):
            raise Refusal(f"{self.folder} has no {table}. Score with {needs}.")
        return pa.concat_tables(parts).to_pandas()
