"""The rules, by the name of the autograd node."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor
from torch.autograd import Function

from gradmill.engine.backward.pieces import Piece
from gradmill.engine.backward.site import Site

Rule = Callable[[Site, int], Tensor | Piece | list[Piece]]
R = TypeVar("R", bound=Rule)
RULES: dict[str | type, Rule] = {}


def register_rule(*operations: str | type[Function]) -> Callable[[R], R]:
    """Decorates `rule(site, argument)`, which gives a [samples, *shape] tensor: each sample's gradient of an argument.

    An operation is an `autograd.Function`, or a node's name as in `engine.slow_parameters`. `argument` counts the
    operation's tensor arguments from 0.
    """

    def register(rule: R) -> R:
        for operation in operations:
            RULES[operation if isinstance(operation, str) else operation._backward_cls] = rule
        return rule

    return register
