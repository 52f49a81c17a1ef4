"""CUDA's fused LSTM and GRU cells. Their arguments are two sets of gates, the state, and a bias for each set."""

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import widened
from gradmill.engine.backward.site import Site, Unsupported
from gradmill.engine.graph.owners import merge
from gradmill.engine.rules.elementwise import total
from gradmill.engine.rules.registry import register_rule

_FIRST_BIAS = 3


@register_rule("ThnnFusedLstmCellBackward0")
def lstm_cell(site: Site, argument: int) -> Tensor:
    first, *others = site.vertex.owners.values()  # of the hidden state, the cell, or both
    owners = merge(first, others[0], site.vertex.shapes[0], site.count) if others else first
    if argument not in (_FIRST_BIAS, _FIRST_BIAS + 1) or owners is None:
        raise Unsupported
    site.owners = owners
    saved = [site.saved(name) for name in ("cx", "result1", "result2")]
    return _bias(site, torch.ops.aten._thnn_fused_lstm_cell_backward_impl(*site.cotangents[:2], *saved, False)[0])


@register_rule("ThnnFusedGruCellBackward0")
def gru_cell(site: Site, argument: int) -> Tensor:
    if argument < _FIRST_BIAS:
        raise Unsupported
    at_gates = torch.ops.aten._thnn_fused_gru_cell_backward(site.given, site.saved("result1"), False)
    return _bias(site, at_gates[argument - _FIRST_BIAS])


def _bias(site: Site, at_gates: Tensor) -> Tensor:
    return widened(total(site.by_sample(at_gates)))
