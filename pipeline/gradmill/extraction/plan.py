"""What an extraction would do, and every refusal that can come before a worker starts. It writes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gradmill.data.facts import Facts
from gradmill.data.shards import Shard
from gradmill.data.source import Source
from gradmill.data.sources import open_source
from gradmill.engine.layout import Layout
from gradmill.errors import Refusal, listed
from gradmill.extraction import identity, revision, sizes
from gradmill.extraction.config import ExtractionConfig
from gradmill.extraction.previous import Previous
from gradmill.extraction.trial import run_trial
from gradmill.schemas import encode_schema
from gradmill.spec import Sketch
from gradmill.store.folder import Folder
from gradmill.store.health import readable
from gradmill.store.manifest import Manifest, Parameter
from gradmill.store.rows import MAX_WIDTH, make_schema
from gradmill.tasks import fingerprints
from gradmill.tasks.config import data_needs
from gradmill.tasks.models.loading import load
from gradmill.tasks.task import Task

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
    folder_state: str  # that this was planned from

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


def plan(config: ExtractionConfig) -> Plan:
    folder = output_folder(config)
    previous = Previous(folder, config)
    source = open_source(config.data, data_needs(config.model, config.task))
    files = source.files(revision.known_files(previous.shards.values()))
    previous.check_files(files)
    facts = source.describe(Facts.from_json(previous.manifest.facts) if previous.manifest else None)
    task = Task(load(config.model, config.task), config.task, config.data, facts, config.output.extra)
    manifest = previous.continued(_describe(config, source, task), files)

    row_bytes = manifest.width * np.dtype(manifest.dtype).itemsize + sizes.SCALAR_BYTES
    has_work = manifest.parts.keys() != previous.shards.keys() or manifest.rows != source.count()
    if has_work:
        trial = run_trial(config, source, task, row_bytes)
        manifest.slow_parameters |= trial.slow_parameters
        manifest.unused_parameters = trial.unused_parameters
        row_bytes += trial.other_bytes

    parameters = sum(parameter.numel() for parameter in task.model.parameters())
    most = config.output.shard_rows or sizes.shard_rows(row_bytes, parameters, source.count())
    shards = revision.revise(previous.shards, files, lambda names: source.plan(most, names))
    manifest.fingerprints["data"] = identity.data_fingerprint(shards.values())
    manifest.pending = {name: shard.to_json() for name, shard in shards.items() if name not in manifest.parts}
    obsolete = previous.settle(manifest)
    return Plan(
        config=config,
        folder=folder,
        manifest=manifest,
        pending={name: shards[name] for name in manifest.pending},
        obsolete=obsolete,
        row_bytes=row_bytes,
        model_bytes=sizes.model_bytes(task.model),
        up_to_date=previous.finished and not has_work,
        folder_state=previous.state,
    )


def output_folder(config: ExtractionConfig) -> Folder:
    config.validate()
    if not config.output.path:
        raise Refusal("output.path is not set. Give a folder or a URI.")
    return Folder(config.output.path)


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
        fingerprints={"weights": fingerprints.of_weights(task.model)},
        facts=source.facts.to_json(),
    )
