"""The `gradient` section of a config, and the sections of an extraction together."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from gradmill.data.config import DataConfig, check_choice
from gradmill.errors import Refusal
from gradmill.spec import CLASS_PREDICTION, TOKEN_COUNT, GradientSpec, Sketch, form_named
from gradmill.store.config import OWN_COLUMNS, OutputConfig
from gradmill.tasks.config import LANGUAGE_KINDS, ModelConfig, TaskConfig

# A multiple of each parameter's mean moment, chosen on a language model and two classifiers together.
KRONECKER_DAMPING = 1.0


@dataclass
class GradientConfig:
    params: Any = None  # a glob or a list of globs over parameter and module names; by default the trainable ones
    exclude: list[str] = field(default_factory=list)  # globs taken out of that selection
    last: int | None = None  # instead of params: the last N modules that own parameters directly
    form: str = "full"  # full | sketch | norm
    dim: int = 4096  # the sketch's width
    seed: int = 0  # of the sketch's projection
    precondition: str | None = None  # kronecker | adam: applied before a row is flattened or sketched
    curvature: str | None = None  # the folder of a fitted curvature to use, instead of fitting one
    damping: float | None = None  # of precondition=kronecker: a multiple of each parameter's mean moment
    optimizer_state: str | None = None  # for adam: a saved optimizer; by default the one beside the checkpoint

    @property
    def plain(self) -> "GradientConfig":
        return replace(self, precondition=None, curvature=None, damping=None, optimizer_state=None)

    @property
    def for_queries(self) -> "GradientConfig":
        """Adam's update is a training sample's, and is compared with a query's plain gradient."""
        return self if self.precondition == "kronecker" else self.plain

    @property
    def fits_curvature(self) -> bool:
        return self.precondition == "kronecker" and self.curvature is None

    @property
    def chosen_damping(self) -> float:
        return KRONECKER_DAMPING if self.damping is None else self.damping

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
        nested = any(isinstance(item, list | dict | None) for item in self.patterns or ())
        if isinstance(self.params, bool) or nested or self.patterns == []:
            raise Refusal(f"gradient.params is {self.params!r}. Give a list of names or globs, such as [layer4,fc].")
        if self.params is not None and self.last is not None:
            raise Refusal("gradient.params and gradient.last both select parameters. Set one of them.")
        if self.last is not None and self.last < 1:
            raise Refusal(f"gradient.last is {self.last}. Give a number of layers, 1 or more.")
        if self.dim < 1:
            raise Refusal(f"gradient.dim is {self.dim}. Give the sketch's width, 1 or more.")
        check_choice("gradient.precondition", self.precondition, ("kronecker", "adam"))
        if self.precondition and not self.spec.form.has_gradient:
            raise Refusal("gradient.form=norm stores no rows to precondition. Set it to sketch or full.")
        if self.damping is not None and self.precondition != "kronecker":
            raise Refusal("gradient.damping is for gradient.precondition=kronecker. Scores have score.damping.")
        if not 0 < self.chosen_damping < math.inf:
            raise Refusal(f"gradient.damping is {self.damping}. Give a positive number, or leave it out.")


@dataclass
class ExtractionConfig:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    gradient: GradientConfig = field(default_factory=GradientConfig)
    output: OutputConfig = field(default_factory=OutputConfig)

    def validate(self) -> None:
        self.validate_sections()
        if self.model.checkpoints is not None:
            raise Refusal("model.checkpoints is for `value`. A run has one set of weights: set model.checkpoint.")
        for key, needed in (("curvature", "kronecker"), ("optimizer_state", "adam")):
            if getattr(self.gradient, key) is not None and self.gradient.precondition != needed:
                raise Refusal(f"gradient.{key} is set, and only gradient.precondition={needed} reads it.")

    def validate_sections(self) -> None:
        """The checks that hold for `value` too."""
        for section in (self.model, self.data, self.task, self.gradient, self.output):
            section.validate()
        if "token_gradient" in self.output.extra and self.gradient.spec.form.has_slices:
            raise Refusal(
                "output.extra=[token_gradient] would store a full gradient for every token. "
                "Set gradient.form=sketch or gradient.form=norm."
            )
        if "token_gradient" in self.output.extra and self.gradient.precondition:
            raise Refusal("output.extra=[token_gradient] cannot be preconditioned. Leave out one of the two.")
        for name, kinds in ((CLASS_PREDICTION, ("classification",)), (TOKEN_COUNT, LANGUAGE_KINDS)):
            if name in self.output.extra and self.task.kind not in kinds:
                raise Refusal(f"output.extra=[{name}] is for task.kind={' or '.join(kinds)}, not {self.task.kind}.")
        own = {name.lower() for name in (*OWN_COLUMNS, *self.output.extra)}  # Spark and DuckDB ignore letter case
        if clashes := [name for name in self.data.keep if name.lower() in own]:
            raise Refusal(
                f"data.keep names {', '.join(clashes)}, which the output has a column for already. "
                "Rename it in the input, or leave it out and join on sample_id."
            )
