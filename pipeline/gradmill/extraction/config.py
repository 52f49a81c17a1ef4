"""The `gradient` section of a config, and the sections of an extraction together."""

from dataclasses import dataclass, field
from typing import Any

from gradmill.data.config import DataConfig
from gradmill.errors import Refusal
from gradmill.spec import CLASS_PREDICTION, TOKEN_COUNT, GradientSpec, Sketch, form_named
from gradmill.store.config import OWN_COLUMNS, OutputConfig
from gradmill.tasks.config import LANGUAGE_KINDS, ModelConfig, TaskConfig


@dataclass
class GradientConfig:
    params: Any = None  # a glob or a list of globs over parameter and module names; by default the trainable ones
    exclude: list[str] = field(default_factory=list)  # globs taken out of that selection
    last: int | None = None  # instead of params: the last N modules that own parameters directly
    form: str = "full"  # full | sketch | norm
    dim: int = 4096  # the sketch's width
    seed: int = 0  # of the sketch's projection

    @property
    def patterns(self) -> list[Any] | None:
        """`params` as a list. YAML reads the module names of an nn.Sequential as numbers."""
        if self.params is None:
            return None
        items = self.params if isinstance(self.params, list | tuple) else [self.params]
        return [str(item) if isinstance(item, int | float) else item for item in items]

    @property
    def spec(self) -> GradientSpec:
        form = form_named(self.form)
        sketch = Sketch(self.dim, self.seed) if form.is_sketched else None
        return GradientSpec(form, sketch, self.patterns, self.exclude, self.last)

    def validate(self) -> None:
        form_named(self.form, "gradient.form")
        if isinstance(self.params, dict | bool) or self.patterns == []:
            raise Refusal(f"gradient.params is {self.params!r}. Give a list of names or globs, such as [layer4,fc].")
        if self.params is not None and self.last is not None:
            raise Refusal("gradient.params and gradient.last both select parameters. Set one of them.")
        if self.last is not None and self.last < 1:
            raise Refusal(f"gradient.last is {self.last}. Give a number of layers, 1 or more.")
        if self.dim < 1:
            raise Refusal(f"gradient.dim is {self.dim}. Give the sketch's width, 1 or more.")


@dataclass
class ExtractionConfig:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    gradient: GradientConfig = field(default_factory=GradientConfig)
    output: OutputConfig = field(default_factory=OutputConfig)

    def validate(self) -> None:
        for section in (self.model, self.data, self.task, self.gradient, self.output):
            section.validate()
        if "token_gradient" in self.output.extra and self.gradient.spec.form.has_slices:
            raise Refusal(
                "output.extra=[token_gradient] would store a full gradient for every token. "
                "Set gradient.form=sketch or gradient.form=norm."
            )
        for name, kinds in ((CLASS_PREDICTION, ("classification",)), (TOKEN_COUNT, LANGUAGE_KINDS)):
            if name in self.output.extra and self.task.kind not in kinds:
                raise Refusal(f"output.extra=[{name}] is for task.kind={' or '.join(kinds)}, not {self.task.kind}.")
        own = {name.lower() for name in (*OWN_COLUMNS, *self.output.extra)}  # Spark and DuckDB ignore letter case
        if clashes := [name for name in self.data.keep if name.lower() in own]:
            raise Refusal(
                f"data.keep names {', '.join(clashes)}, which the output has a column for already. "
                "Rename it in the input, or leave it out and join on sample_id."
            )
