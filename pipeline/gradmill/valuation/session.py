"""One scoring job from the driver's side: what is refused, what is left to do, and how the results come together."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradmill import __version__, uris
from gradmill.data.config import DataConfig
from gradmill.errors import Refusal, RunFailed, listed
from gradmill.store.lock import Lock
from gradmill.store.manifest import SUCCESS, digest, now
from gradmill.valuation import gather, report
from gradmill.valuation.config import Checkpoint, ScoreConfig
from gradmill.valuation.findings import collect_findings
from gradmill.valuation.folder import NEIGHBORS, REPORT, TABLES, TOTALS, VALUES, WORK, ScoresFolder, table_part
from gradmill.valuation.plan import Piece, Spec, choose_dtype, cut, moment_pieces, score_rows, scored_width
from gradmill.valuation.runs import Pair, check_pairs, fingerprint, open_pairs, usable_rows

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)
MOST_GROUPS = 1000

Data = tuple[DataConfig, DataConfig | None]  # of the training set and of the queries
Executor = Callable[[Spec, list[Piece]], object]  # has a ScoreWorker do every piece


def in_process(spec: Spec, pieces: list[Piece], device: str = "cpu") -> None:
    from gradmill.valuation.worker import ScoreWorker  # only workers need torch

    worker = ScoreWorker(spec, device)
    for piece in pieces:
        worker(piece)


@dataclass
class Scores:
    """A finished folder of scores."""

    folder: ScoresFolder
    manifest: dict[str, Any]

    def values(self) -> "pd.DataFrame":
        """One row for each training sample."""
        return self._frame(VALUES, "the same settings again")

    def neighbors(self) -> "pd.DataFrame":
        """Each query's most helpful and most harmful samples."""
        return self._frame(NEIGHBORS, "a query")

    def totals(self) -> "pd.DataFrame":
        """The values summed by the columns of `sum_by`."""
        return self._frame(TOTALS, "sum_by")

    def _frame(self, table: str, needs: str) -> "pd.DataFrame":
        if not (parts := list(self.folder.read_table(table))):
            raise Refusal(f"{self.folder} has no {table}. Score with {needs}.")
        return pa.concat_tables(parts).to_pandas()


def run_scoring(
    config: ScoreConfig,
    execute: Executor = in_process,
    refresh: bool = False,
    data: Data | None = None,
) -> Scores:
    """Scores, or resumes. `refresh` replaces scores that are out of date, which are otherwise refused.

    `data` is where the report finds the training and query samples; by default, the files that the runs name.
    """
    config.validate()
    return _Scoring(config, execute).run(refresh, data)


class _Scoring:
    def __init__(self, config: ScoreConfig, execute: Executor) -> None:
        self.config, self.execute = config, execute
        self.pairs = open_pairs(config)
        check_pairs(config, self.pairs)
        self.folder = ScoresFolder(str(config.output.path))
        self.train, self.query = self.pairs[0].train, self.pairs[0].query
        self.settings = self._settings()
        self.spec = self._spec()

    def run(self, refresh: bool, data: Data | None) -> Scores:
        if (found := self._existing(refresh)) and found["finished"] and self.folder.exists(SUCCESS):
            log.info("The scores in %s are up to date.", self.folder)
            return Scores(self.folder, found)
        with Lock(self.folder) as lock:
            manifest = self._existing(refresh)  # again: another job may have come and gone
            if manifest is None:
                self.folder.clear()
                manifest = self._new_manifest()
                self.folder.save_manifest(manifest)
            if not manifest["finished"]:
                self._compute(manifest, data, lock)
            self.folder.clear_work()
            self.folder.write(SUCCESS, b"")
        return Scores(self.folder, manifest)

    def _compute(self, manifest: dict[str, Any], data: Data | None, lock: Lock) -> None:
        for subfolder in (WORK, *TABLES):
            self.folder.make(subfolder)
        if self.config.preconditioned:
            for entry, ridge in zip(manifest["checkpoints"], self._whiten()):
                entry["ridge"] = ridge
        pieces = cut(len(self.train), manifest["shard_rows"])
        self._do(pieces, "Scoring")
        lock.check()
        self._finish(manifest, pieces, data)

    def _settings(self) -> dict[str, Any]:
        """All that decides the results."""
        config = self.config
        settings: dict[str, Any] = {key: getattr(config, key) for key in ("method", "top_k", "sum_by", "query_group")}
        if config.preconditioned:
            settings |= {"damping": config.chosen_damping, "moment": config.moment, "max_width": config.max_width}
        return settings | {"weights": [pair.weight for pair in self.pairs], **_fingerprints(self.pairs)}

    def _spec(self) -> Spec:
        runs = [run for pair in self.pairs for run in (pair.train, pair.query) if run is not None]
        queries = groups = np.zeros(0, dtype=np.int64)
        names: list[str | None] = []
        if self.query is not None:
            queries = np.flatnonzero(usable_rows(runs[1::2]))
            if not len(queries):
                raise Refusal("No query has a gradient at every checkpoint. `gradmill status` shows each run's faults.")
            groups, names = np.zeros_like(queries), [None]
        if self.query is not None and (column := self.config.query_group):
            labels = self.query.to_arrow([column])[column].take(queries).cast(pa.string()).combine_chunks()
            encoded = pc.dictionary_encode(labels, null_encoding="encode")
            groups, names = encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist()
            if len(names) > MOST_GROUPS:
                raise Refusal(
                    f"query_group={column} makes {len(names):,} groups, and the limit is {MOST_GROUPS:,}. "
                    "For each query's own best samples, raise top_k and read neighbors/."
                )
        pairs = [
            Checkpoint(uris.absolute(str(pair.train)), pair.query and uris.absolute(pair.query), pair.weight)
            for pair in self.config.pairs
        ]
        output = replace(self.config.output, path=uris.absolute(str(self.config.output.path)))
        config = replace(self.config, train=None, query=None, checkpoints=pairs, output=output)
        numbers = sum(len(run) * run.manifest.width for run in runs)
        return Spec(config, digest(self.settings)[:12], choose_dtype(config, runs), numbers, queries, groups, names)

    def _existing(self, refresh: bool) -> dict[str, Any] | None:
        """The manifest of these very scores, if the folder holds them, whole or in part."""
        manifest = self.folder.load_manifest()
        if manifest is None:
            if foreign := [name for name in self.folder.entries() if not name.startswith(("_", "."))]:
                raise Refusal(
                    f"{self.folder} holds files that are not scores ({listed(foreign)}), and overwrite never deletes "
                    "those. Give an empty or a new folder as output.path."
                )
            return None
        if self.config.output.overwrite:
            return None
        was = manifest["settings"]
        changes = [
            f"{key} has changed" if key in ("train", "query") else f"{key} was {was.get(key)!r} and is now {value!r}"
            for key, value in self.settings.items()
            if was.get(key) != value
        ]
        # With no result yet there is nothing to lose, so what made scoring fail can simply be mended.
        if changes and not refresh and self.folder.results():
            raise Refusal(
                f"{self.folder} holds other scores: {'; '.join(changes)}. "
                "Give another output.path, or replace them with output.overwrite=true."
            )
        damaged = manifest["finished"] and manifest["files"] != self.folder.results()
        return None if changes or damaged else manifest

    def _new_manifest(self) -> dict[str, Any]:
        checkpoints = []
        for given, pair in zip(self.spec.config.pairs, self.pairs):
            width, used = pair.train.manifest.width, scored_width(self.config, pair.train)
            checkpoints.append(uris.redact_config(asdict(given)) | {"width": width, "scored_width": used})
        widest = max(entry["width"] for entry in checkpoints)
        approximation = None
        if self.config.preconditioned and widest > self.config.max_width:
            approximation = (
                f"The gradients have {widest:,} columns, too many for a dense second moment, so they were hashed "
                f"with random signs into max_width={self.config.max_width:,} columns (a count sketch) and scored there."
            )
            log.warning(approximation)
        return {
            "gradmill_version": __version__,
            "created": now(),
            "finished": False,
            "method": self.config.method,
            "damping": self.settings.get("damping"),
            "approximation": approximation,
            "checkpoints": checkpoints,
            "shard_rows": score_rows(self.config, self.train, len(self.spec.queries)),
            "settings": self.settings,
        }

    def _do(self, pieces: list[Piece], activity: str) -> None:
        done = self.folder.entries(WORK).keys()
        written = self.folder.results()
        pending = [
            piece
            for piece in pieces
            if self.spec.result_of(piece) not in done
            or (piece.moment_of is None and table_part(VALUES, piece.index) not in written)
        ]
        if pending:
            resumed = f" ({len(pieces) - len(pending):,} of {len(pieces):,} pieces are done)" * (pending != pieces)
            log.info("%s %s rows%s", activity, f"{sum(piece.rows for piece in pending):,}", resumed)
            self.execute(self.spec, pending)

    def _whiten(self) -> list[float]:
        """Makes sure that each checkpoint's whitener is stored, and returns their ridges."""
        done = self.folder.entries(WORK)
        pieces = {
            checkpoint: moment_pieces(self.config, pair.train, checkpoint)
            for checkpoint, pair in enumerate(self.pairs)
            if self.spec.whitener_of(checkpoint) not in done
        }
        self._do([piece for some in pieces.values() for piece in some], "Summing the second moment of")
        for checkpoint, its_pieces in pieces.items():
            gather.store_whitener(self.folder, self.spec, checkpoint, self.pairs[checkpoint].train, its_pieces)
        names = map(self.spec.whitener_of, range(len(self.pairs)))
        return [float(self.folder.read_arrays(name)["ridge"]) for name in names]

    def _finish(self, manifest: dict[str, Any], pieces: list[Piece], data: Data | None) -> None:
        if _fingerprints(open_pairs(self.config)) != _fingerprints(self.pairs):
            self.folder.clear()
            raise RunFailed("A run changed while it was being scored. Score again with output.overwrite=true.")
        scored = sum(len(part) for part in self.folder.read_table(VALUES, ["loss"]))
        if not scored:
            raise RunFailed("No sample has a gradient at every checkpoint. `gradmill status` shows each run's faults.")
        manifest |= {"rows": scored, "rows_left_out": len(self.train) - scored, "queries": len(self.spec.queries)}
        manifest["queries_left_out"] = 0 if self.query is None else len(self.query) - len(self.spec.queries)
        gather.write_neighbors(self.folder, self.spec, self.pairs[0], pieces)
        gather.write_totals(self.folder, self.config.sum_by)
        layers = gather.layer_squares(self.folder, self.spec, self.train, pieces)
        findings = collect_findings(self.folder, self.pairs[0], self.spec.queries, layers, data)
        self.folder.write(REPORT, report.render(manifest, findings).encode())
        manifest |= {"finished": True, "files": self.folder.results()}
        self.folder.save_manifest(manifest)


def _fingerprints(pairs: list[Pair]) -> dict[str, str]:
    return {role: digest([fingerprint(getattr(pair, role)) for pair in pairs]) for role in ("train", "query")}
