"""Compares the data's classes with the model's outputs."""

from collections.abc import Callable

from torch import Tensor

from gradmill.data.facts import Facts
from gradmill.errors import Refusal, listed


def check_classes(facts: Facts, outputs: int, transformed: bool, warn: Callable[[str], None]) -> None:
    """`transformed` labels are not those that the facts describe."""
    if not transformed:
        for label, place in facts.extreme_labels:
            if not 0 <= label < outputs:
                raise Refusal(
                    f"The label {label} of {place} is outside the model's classes, 0 to {outputs - 1}. If labels are "
                    "names, or count from 1, list them in data.classes. A label of -100 marks a row as having none."
                )
    classes = facts.classes
    if classes is None:
        return
    fits = len(classes) == outputs or (outputs == 1 and len(classes) == 2)
    if not fits and len(classes) > outputs:
        if facts.class_rule == "data.classes":
            raise Refusal(f"data.classes lists {len(classes)} names, and the model has {outputs} outputs.")
        if not transformed:
            name, place = facts.rarest_label
            raise Refusal(
                f"The data has {len(classes)} class names, and the model {outputs} outputs. The rarest is {name!r}, "
                f"in {place}. Mend the labels, or list the model's classes in data.classes."
            )
    if not fits or facts.class_rule.startswith("sorted"):
        numbered = (f"{name if name.isprintable() else repr(name)}={index}" for index, name in enumerate(classes))
        warn(
            f"The data names {len(classes)} classes, and the model has {outputs} outputs. They are numbered "
            f"{listed(numbered, 10)}. If the model was trained with another order, set data.classes."
        )


def check_logits(output: Tensor, warn: Callable[[str], None]) -> None:
    if output.ndim == 2 and bool((output >= 0).all() and ((output.sum(1) - 1).abs() < 1e-4).all()):
        warn(
            "The model's outputs look like probabilities, and cross-entropy takes logits. "
            "Remove its last softmax, or set task.kind=custom with a criterion that fits."
        )
