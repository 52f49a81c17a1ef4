"""What an extraction would do, and every refusal that can come before a worker starts. It writes nothing."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from pyarrow import fs

from gradmill.data.shards import Shard
from gradmill.data.source import Source
from gradmill.data.sources import open_source
from gradmill.engine.layout import Layout
from gradmill.engine.sketch import Sketch
from gradmill.errors import Refusal
from gradmill.extraction import identity, revision, sizes
from gradmill.extraction.config import ExtractionConfig
from gradmill.extraction.sizes import readable
from gradmill.extraction.trial import Trial, run_trial
from gradmill.status import Status
from gradmill.store.folder import Folder
from gradmill.store.ledger import Survey, listed
from gradmill.store.manifest import MANIFEST, SUCCESS, DamagedManifest, Manifest, Parameter
from gradmill.store.rows import MAX_WIDTH, encode_schema, make_schema
from gradmill.tasks.config import data_needs
from gradmill.tasks.task import Task, build_task

_S3_COPY_BYTES = 5 << 30  # the largest object that S3 renames in one request
_SHOWN_PARAMETERS = 400


@dataclass
class Plan:
    config: ExtractionConfig
    folder: Folder
    manifest: Manifest  # as it will be when the work begins
    pending: dict[str, Shard]
    obsolete: dict[str, int]  # the parts to delete first, and their sizes
    row_bytes: int
    model_bytes: int
    up_to_date: bool
    seen: bytes | None  # the manifest that this was planned from

    @property
    def rows(self) -> int:
        return self.manifest.rows + self.pending_rows

    @property
    def pending_rows(self) -> int:
        return sum(shard.rows for shard in self.pending.values())

    @property
    def pending_bytes(self) -> int:
        """With each part's mean, which is as large as a row."""
        return (self.pending_rows + min(len(self.pending), self.pending_rows // 8)) * self.row_bytes

    def check_room(self) -> None:
        """Refuses an output that would not fit."""
        largest = max((shard.rows for shard in self.pending.values()), default=0) * self.row_bytes
        if self.folder.filesystem.type_name == "s3" and largest > _S3_COPY_BYTES:
            raise Refusal(
                f"A part would take {readable(largest)}, and S3 renames at most 5 GiB. "
                "Lower output.shard_rows, or set gradient.form=sketch."
            )
        free = self.folder.free_bytes()
        least = self.pending_bytes // (1 if self.config.output.compression == "none" else 3)
        if free is not None and least > free + sum(self.obsolete.values()):
            head = (
                f"The output would take {readable(self.pending_bytes)} ({self.pending_rows:,} rows of "
                f"{readable(self.row_bytes)}), and the disk of {self.folder} has {readable(free)} free. Either:"
            )
            raise Refusal("\n  ".join([head, *self._ways_to_shrink(), "give an output.path with more room"]))

    def _ways_to_shrink(self) -> list[str]:
        manifest, rows, dim = self.manifest, self.pending_rows, self.config.gradient.dim
        sketch = rows * (dim * np.dtype(manifest.dtype).itemsize + sizes.SCALAR_BYTES)
        ways = {
            f"set gradient.form=sketch, for {readable(sketch)}": manifest.form == "full" and manifest.width > dim,
            "lower gradient.dim": manifest.form == "sketch",
            f"set gradient.form=norm, for {readable(rows * sizes.SCALAR_BYTES)}": manifest.form != "norm",
            "select fewer parameters, with gradient.params or gradient.last": manifest.form == "full",
            "set output.dtype=float32, for half": manifest.dtype == "float64",
            "leave out columns of output.extra or data.keep": manifest.extra or manifest.keep,
        }
        return [way for way, applies in ways.items() if applies]

    def __str__(self) -> str:
        manifest = self.manifest
        shown = manifest.layout[:_SHOWN_PARAMETERS]
        margin = max(len(entry.name) for entry in shown)
        lines = [f"Parameters: {len(manifest.layout):,}, with {sum(entry.size for entry in manifest.layout):,} numbers"]
        for entry in shown:
            aliases = f"  (also {', '.join(entry.aliases)})" if entry.aliases else ""
            lines.append(f"  {entry.name:{margin}}  {list(entry.shape)}{aliases}")
        if len(shown) < len(manifest.layout):
            lines.append(f"  and {len(manifest.layout) - len(shown):,} more")
        lines += parameter_notes(manifest.slow_parameters, manifest.unused_parameters)
        size = sum(part.bytes for part in manifest.parts.values()) + self.pending_bytes
        free = self.folder.free_bytes()
        lines += [
            f"Form:   {manifest.form}" + (f", {manifest.width:,} {manifest.dtype} a row" if manifest.width else ""),
            f"Rows:   {self.rows:,}, of which {self.pending_rows:,} to compute",
            f"Shards: {len(manifest.parts) + len(self.pending):,}, of which {len(self.pending):,} to compute",
            f"Output: {self.folder}, about {readable(size)}" + ("" if free is None else f" ({readable(free)} free)"),
        ]
        if self.obsolete:
            lines.append(f"To delete first: {listed(self.obsolete)}")
        return "\n".join(lines)


def parameter_notes(slow: Mapping[str, str], unused: list[str]) -> list[str]:
    notes = []
    if slow:
        notes.append(f"On the slow, exact path: {listed((f'{name} ({node})' for name, node in slow.items()), 50)}")
    if unused:
        notes.append(f"Not used by the first samples' loss, so zero for them: {listed(unused, 50)}")
    return notes


def allowed_errors(config: ExtractionConfig, rows: int) -> int:
    return math.ceil(round(config.output.max_error_share * rows, 6))


def plan(config: ExtractionConfig) -> Plan:
    config.validate()
    if not config.output.path:
        raise Refusal("output.path is not set. Give a folder or a URI.")
    folder = Folder(config.output.path)
    entries = folder.entries()
    seen = folder.read(MANIFEST)
    found = _stored_run(folder, seen, entries, config.output.overwrite)
    survey = Survey.of(folder, entries, found)
    survey.check_foreign(folder, seen is not None)
    # A run with no good row has nothing to lose, so its cause can be mended with no need to overwrite.
    stored = found if found and not config.output.overwrite and any(part.ok for part in found.parts.values()) else None

    source = open_source(config.data, data_needs(config.model, config.task))
    shards = _stored_shards(stored, config, folder)
    files = source.files(revision.known_files(shards.values()))
    if stored and config.data.on_change != "update":
        _refuse_changed_files(folder, [shards[name] for name in stored.parts], files)
    facts = source.describe(stored.facts if stored else None)
    task = build_task(config.model, config.task, config.data, facts, extra=config.output.extra, device="cpu")
    manifest = _describe(config, source, task)
    if stored:
        _refuse_differences(folder, identity.model_differences(stored, manifest))
        manifest = replace(stored, config=manifest.config, facts=facts, parts=_sound_parts(stored, entries, config))
        manifest.parts = {
            name: part for name, part in manifest.parts.items() if not revision.is_stale(shards[name], files)
        }

    gradient_bytes = manifest.width * np.dtype(manifest.dtype).itemsize
    has_work = manifest.parts.keys() != shards.keys() or source.count() != manifest.rows
    trial = run_trial(config, source, task, gradient_bytes) if has_work else Trial()
    if has_work:
        manifest.slow_parameters = manifest.slow_parameters | trial.slow_parameters
        manifest.unused_parameters = trial.unused_parameters
    row_bytes = gradient_bytes + trial.other_bytes + sizes.SCALAR_BYTES
    parameters = sum(parameter.numel() for parameter in task.model.parameters())
    most = config.output.shard_rows or sizes.shard_rows(row_bytes, parameters, source.count())
    shards = revision.revise(shards, files, lambda names: source.plan(most, names))
    manifest.fingerprints = manifest.fingerprints | {"data": identity.data_fingerprint(shards.values())}
    manifest.pending = {name: shard.to_json() for name, shard in shards.items() if name not in manifest.parts}

    if not config.output.overwrite:
        if found is None:
            manifest.catch_up(folder, entries)  # the manifest alone was lost
        if strays := [name for name in survey.own if name not in manifest.parts]:
            _refuse_differences(folder, [f"it holds parts of another run: {listed(strays)}"])
    owned = [*(found.parts if found else ()), *(found.pending if found else ()), *survey.own]
    obsolete = {name: entries[name].size or 0 for name in owned if name in entries and name not in manifest.parts}
    complete = stored is not None and stored.finished and SUCCESS in entries and not has_work
    pending = {name: shards[name] for name in manifest.pending}
    return Plan(config, folder, manifest, pending, obsolete, row_bytes, sizes.model_bytes(task.model), complete, seen)


def _stored_run(
    folder: Folder, content: bytes | None, entries: Mapping[str, fs.FileInfo], overwrite: bool
) -> Manifest | None:
    try:
        manifest = None if content is None else Manifest.from_json(content, folder)
    except DamagedManifest:
        if overwrite:
            return None
        raise
    if manifest and not overwrite:
        manifest.catch_up(folder, entries)
    return manifest


def _stored_shards(stored: Manifest | None, config: ExtractionConfig, folder: Folder) -> dict[str, Shard]:
    if stored is None:
        return {}
    _refuse_differences(folder, identity.config_differences(stored, config))
    planned = {name: part.shard for name, part in stored.parts.items()} | stored.pending
    return {name: Shard.from_json(shard) for name, shard in planned.items()}


def _sound_parts(stored: Manifest, entries: Mapping[str, fs.FileInfo], config: ExtractionConfig) -> dict:
    """Without damaged parts; and, if errors stopped the run, without the parts that hold them."""
    unsound = set(stored.damaged(entries))
    errors = Counter({name: part.statuses.get(Status.ERROR, 0) for name, part in stored.parts.items()})
    if not stored.finished and errors.total() > allowed_errors(config, stored.facts["rows"]):
        unsound |= set(+errors)
    return {name: part for name, part in stored.parts.items() if name not in unsound}


def _describe(config: ExtractionConfig, source: Source, task: Task) -> Manifest:
    gradient, output = config.gradient, config.output
    layout = Layout.select(task.model, gradient.patterns, gradient.exclude, gradient.last)
    width = {"full": layout.width, "sketch": gradient.dim, "norm": 0}[gradient.form]
    if width > MAX_WIDTH:
        raise Refusal(
            f"A gradient would have {width:,} numbers, and a row holds at most {MAX_WIDTH:,}. "
            "Set gradient.form=sketch with a smaller gradient.dim, or select fewer parameters with gradient.params."
        )
    sketch = {"dim": gradient.dim, "seed": gradient.seed, "version": Sketch.version}
    id_column, *kept = source.schema
    return Manifest(
        kind="extraction",
        form=gradient.form,
        width=width,
        dtype=output.dtype,
        layout=[Parameter.of(entry) for entry in layout],
        sketch=sketch if gradient.form == "sketch" else None,
        extra=list(output.extra),
        keep=[column.name for column in kept],
        schema=encode_schema(make_schema(id_column.type, output.dtype, gradient.form, output.extra, kept)),
        config=identity.recorded_config(config),
        settings=identity.settings_of(config),
        fingerprints=task.fingerprints(),
        facts=source.facts,
    )


def _refuse_changed_files(folder: Folder, finished: list[Shard], files: Mapping[str, str]) -> None:
    known = revision.known_files(finished)
    kinds = {
        "changed": [name for name, mark in known.items() if files.get(name, mark) != mark],
        "is gone": [name for name in known if name not in files],
    }
    differences = [f"the data {how}: {listed(names)}" for how, names in kinds.items() if names]
    _refuse_differences(folder, differences, "data.on_change=update to compute only their parts again, or ")


def _refuse_differences(folder: Folder, differences: list[str], cure: str = "") -> None:
    if differences:
        lines = "".join(f"\n  {difference}" for difference in differences)
        raise Refusal(
            f"{folder} holds another run than this config describes:{lines}\n"
            f"Give another output.path, or set {cure}output.overwrite=true to start over."
        )
