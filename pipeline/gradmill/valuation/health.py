"""`status` and `verify` for any folder that gradmill wrote: a run, scores, a valuation or a history of them."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from gradmill import uris
from gradmill.store import health
from gradmill.store.curvature import CurvatureFolder
from gradmill.store.folder import Folder
from gradmill.store.lock import holder
from gradmill.store.manifest import MANIFEST, SCORES_FORMAT, SUCCESS
from gradmill.store.reader import Run
from gradmill.valuation.folder import CHECKPOINTS, CURVATURE, HEAD, RUNS, SCORES, ScoresFolder
from gradmill.valuation.history.versions import VERDICT, History, Version, folder_name
from gradmill.valuation.runs import was_scored

_SCORED = {"train": "rows", "query": "queries"}  # where the scores' manifest counts each run's rows


@dataclass
class ValuationStatus:
    path: str
    kind: str  # scores | valuation | history
    state: str  # finished | running | stopped | damaged
    scores: dict[str, Any] | None
    train: health.RunStatus | None = None
    query: health.RunStatus | None = None
    failed_expectations: list[str] = field(default_factory=list)
    version: int | None = None  # of a history: the last one, finished or not, which the fields above describe
    newest: int | None = None  # the version that readers are given
    versions: list[Version] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"ok": self.state == "finished" and not self.failed_expectations, **asdict(self)}, indent=2)

    def __str__(self) -> str:
        lines = [f"{self.path}: {self.state}" + (f", version {self.version}" if self.version else "")]
        lines += [f"An expectation failed: {reason}" for reason in self.failed_expectations]
        for version in self.versions[-10:]:
            notes = {"failed": version.failures, "pruned": not version.kept, "current": version.version == self.newest}
            marks = "".join(f", {note}" for note, applies in notes.items() if applies)
            lines.append(f"  {version.version}: {version.date}, {version.checkpoint}, {version.rows:,} rows{marks}")
        lines += [f"\n{run}" for run in (self.train, self.query) if run]
        if self.scores:
            rows = "" if self.scores["rows"] is None else f", {self.scores['rows']:,} rows"
            lines.append(f"\nScores: {self.scores['state']}, method {self.scores['method']}{rows}")
        return "\n".join(lines)


def status(path: uris.Location) -> health.RunStatus | ValuationStatus:
    folder = Folder(path)
    if _holds_scores(folder):
        scores = _scores_status(ScoresFolder(path))
        return ValuationStatus(str(folder), "scores", scores["state"], scores)
    history = History(path)
    if not history.exists:
        return _valuation_status(path) if _holds_valuation(folder) else health.status(path)
    number = _last_number(history)
    found = _valuation_status(history.path_of(number))
    found.path, found.kind, found.version, found.versions = str(folder), "history", number, history.versions
    found.newest = sound.version if (sound := history.newest_sound()) else None
    if number <= len(history.versions):
        found.failed_expectations = history.versions[-1].failures
    elif holder(folder):
        found.state = "running"
    elif found.state == "finished":  # it is not recorded yet
        found.state = "stopped"
    return found


def verify(path: uris.Location) -> health.Verification:
    """Of a history, every finished version that is kept."""
    folder = Folder(path)
    if _holds_scores(folder):
        return _verify_scores(ScoresFolder(path))
    history = History(path)
    if history.exists:
        kept = [version.version for version in history.versions if version.kept]
        return _joined(folder, {folder_name(n): _verify_valuation(history.path_of(n)) for n in kept})
    return _verify_valuation(path) if _holds_valuation(folder) else health.verify(path)


def _holds_scores(folder: Folder) -> bool:
    return f'"format": "{SCORES_FORMAT}"'.encode() in (folder.read(MANIFEST) or b"")[:100]


def _holds_valuation(folder: Folder) -> bool:
    names = [*_beneath(folder, "train", CURVATURE), SCORES, HEAD]
    return not folder.exists(MANIFEST) and any(folder.exists(f"{name}/{MANIFEST}") for name in names)


def _beneath(folder: Folder, *names: str) -> list[str]:
    """The subfolders of these names that have a manifest, directly or for each of `model.checkpoints`."""
    places = ["", *(f"{CHECKPOINTS}/{name}/" for name in sorted(folder.entries(CHECKPOINTS)))]
    return [place + name for place in places for name in names if folder.exists(f"{place}{name}/{MANIFEST}")]


def _last_number(history: History) -> int:
    finished = len(history.versions)
    return finished + 1 if not finished or Folder(history.path_of(finished + 1)).entries() else finished


def _scores_status(folder: ScoresFolder) -> dict[str, Any]:
    manifest = folder.load_manifest() or {}
    state = "stopped"
    if holder(folder):
        state = "running"
    elif manifest.get("finished") and folder.exists(SUCCESS):
        state = "finished" if folder.is_whole() else "damaged"
    keys = ("method", "created", "rows", "rows_left_out", "queries", "queries_left_out")
    return {"path": str(folder), "state": state} | {key: manifest.get(key) for key in keys}


def _valuation_status(path: uris.Location) -> ValuationStatus:
    folder = Folder(path)
    runs = {name: health.status(uris.join(path, name)) for name in _beneath(folder, *RUNS)}
    scores = _scores_status(ScoresFolder(uris.join(path, SCORES)))
    if scores["state"] == "finished" and _scores_are_stale(path):
        scores["state"] = "stopped"
    states = {scores["state"], *(run.state for run in runs.values())}
    if any(holder(Folder(uris.join(path, name))) for name in (HEAD, *_beneath(folder, CURVATURE))):
        states.add("running")
    state = next(state for state in ("running", "damaged", "stopped", "finished") if state in states)
    failures = json.loads(folder.read(VERDICT) or b"[]")
    shown = scores if scores["method"] else None
    return ValuationStatus(str(folder), "valuation", state, shown, runs.get("train"), runs.get("query"), failures)


def _scores_are_stale(path: uris.Location) -> bool:
    """As they are when a job has extracted anew, and stopped before it scored."""
    manifest = ScoresFolder(uris.join(path, SCORES)).load_manifest() or {}
    scored = [name for name, count in _SCORED.items() if manifest.get(count)]
    if len(manifest.get("checkpoints", ())) > 1:  # their runs lie beneath checkpoints/
        return False
    present = [name for name in scored if Folder(path).exists(f"{name}/{MANIFEST}")]
    return not all(was_scored(manifest, Run(uris.join(path, name)), name) for name in present)


def _verify_scores(folder: ScoresFolder) -> health.Verification:
    manifest = folder.load_manifest()
    if manifest is None or not manifest["finished"]:
        return health.Verification(str(folder), False, 0, 0)
    sizes, problems = folder.results(), {}
    for name, size in manifest["files"].items():
        if name not in sizes:
            problems[name] = "is missing"
        elif sizes[name] != size:
            problems[name] = f"has {sizes[name]:,} bytes, not {size:,}"
        elif name in manifest.get("checksums", {}) and folder.checksum(name) != manifest["checksums"][name]:
            problems[name] = "has changed since it was written: its checksum differs"
    problems |= dict.fromkeys(sizes.keys() - manifest["files"].keys(), "is not a part of these scores")
    return health.Verification(str(folder), folder.exists(SUCCESS), len(manifest["files"]), manifest["rows"], problems)


def _verify_valuation(path: uris.Location) -> health.Verification:
    folder, scores = Folder(path), ScoresFolder(uris.join(path, SCORES))
    found = {name: health.verify(uris.join(path, name)) for name in _beneath(folder, *RUNS)}
    whole = _joined(folder, found | {SCORES: _verify_scores(scores)})
    whole.rows = max((each.rows for name, each in found.items() if name.endswith("train")), default=0)
    for name in _beneath(folder, CURVATURE):
        damaged = CurvatureFolder(uris.join(path, name)).damaged()
        whole.problems |= {f"{name}/{file}": fault for file, fault in damaged.items()}
    whole.finished = whole.finished and not _scores_are_stale(path)
    manifest = scores.load_manifest() or {}
    for name, count in _SCORED.items():
        if manifest.get(count) and sum(place.endswith(name) for place in found) < len(manifest["checkpoints"]):
            whole.problems[f"{name}/{MANIFEST}"] = "is missing"
    return whole


def _joined(folder: Folder, found: dict[str, health.Verification]) -> health.Verification:
    return health.Verification(
        path=str(folder),
        finished=bool(found) and all(each.finished for each in found.values()),
        parts=sum(each.parts for each in found.values()),
        rows=sum(each.rows for each in found.values()),
        problems={f"{place}/{name}": fault for place, each in found.items() for name, fault in each.problems.items()},
    )
