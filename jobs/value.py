"""`gradmill value`: extracts the training set and the query set, then scores. Skips what is already done."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gradmill.data.config import DataConfig
from gradmill.errors import Refusal, suggest
from gradmill.tasks.config import data_needs
from gradmill.uris import join
from gradmill.valuation.config import ScoreOptions, ScoreOutput

from .config import ExtractJob
from .extract import extract
from .launch import launch
from .score import ScoreJob, score


@dataclass
class ValueJob(ExtractJob):
    query: dict[str, Any] = field(default_factory=dict)  # keys of `data` that differ for the query set; optional
    score: ScoreOptions = field(default_factory=ScoreOptions)

    def validate(self) -> None:
        super().validate()
        self.score.validate()
        if self.gradient.form == "norm":
            raise Refusal("gradient.form=norm stores no gradients to score. Set it to sketch or full.")
        if self.score.method == "trak" and not self.task.margin:
            raise Refusal("score.method=trak needs margin gradients. Set task.margin=true.")
        query = self.query_data()
        self.score.check_columns(self.data.keep, query.keep if query else None)

    def query_data(self) -> DataConfig | None:
        if not self.query:
            return None
        known = [key.name for key in fields(DataConfig)]
        for key in self.query.keys() - set(known):
            raise Refusal(f"There is no key query.{key}. {suggest(key, known)}")
        if self.query.get("path") is None and self.query.get("build") is None:
            raise Refusal("query names no data. Set query.path or query.build.")
        try:
            typed = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(DataConfig), self.query))
        except OmegaConfBaseException as error:
            raise Refusal(f"Wrong value for query.{error.full_key}: {str(error).splitlines()[0]}") from None
        given = {key: getattr(typed, key) for key in ("path", "build", *self.query)}
        if isinstance(given["build"], dict) and "_target_" not in given["build"] and isinstance(self.data.build, dict):
            given["build"] = self.data.build | given["build"]  # the same builder, with other arguments
        return replace(self.data, **given)


@dataclass
class EitherJob(ValueJob):
    """For the commands that take the config of `extract` as well as that of `value`."""

    @property
    def is_valuation(self) -> bool:
        return bool(self.query) or self.score != ScoreOptions()

    def validate(self) -> None:
        (ValueJob if self.is_valuation else ExtractJob).validate(self)


def main(argv: list[str]) -> None:
    launch("value", ValueJob, value, argv, example="digits_value")


def value(job: ValueJob) -> None:
    root = str(job.output.path)
    train, query = extractions(job)
    facts = extract(train).manifest.facts
    if query and (data := job.query_data()):
        extract(replace(query, data=_with_classes(data, facts)))
    scoring = ScoreJob(
        **vars(job.score),
        train=train.output.path,
        query=join(root, "query") if query else None,
        output=ScoreOutput(join(root, "scores"), job.output.overwrite),
        cluster=job.cluster,
    )
    score(scoring, refresh=True, data=(job.data, query.data if query else None))


def extractions(job: ValueJob) -> tuple[ExtractJob, ExtractJob | None]:
    """Those of the training set and the query set. A mistake in the latter is refused now, not hours later."""
    from gradmill.data.sources import open_source
    from gradmill.store.folder import Folder
    from gradmill.store.manifest import MANIFEST, Manifest

    root = str(job.output.path)
    if Folder(root).exists(MANIFEST):
        raise Refusal(f"{Folder(root)} is a run itself, and `value` writes three beneath it. Give another output.path.")
    # The report's share of each layer cannot be read off a sketch.
    train = _extraction(job, job.data, "train", ["param_norms"] if job.gradient.form == "sketch" else [])
    if (query := job.query_data()) is None:
        return train, None
    needs = data_needs(job.model, job.task)
    if not job.output.overwrite and (stored := Manifest.load(Folder(join(root, "query")))):
        query = _with_classes(query, stored.facts)
    else:
        query = _with_classes(query, open_source(job.data, needs).describe().to_json())
        open_source(query, needs).describe()
    return train, _extraction(job, query, "query", [])


def _with_classes(query: DataConfig, training_facts: dict[str, Any]) -> DataConfig:
    """The query set may lack some classes, and would then number the rest differently."""
    return replace(query, classes=query.classes or training_facts.get("classes"))


def _extraction(job: ValueJob, data: DataConfig, name: str, extra: list[str]) -> ExtractJob:
    columns = list(dict.fromkeys([*job.output.extra, *extra]))
    output = replace(job.output, path=join(str(job.output.path), name), extra=columns)
    return ExtractJob(job.model, data, job.task, job.gradient, output, job.cluster)
