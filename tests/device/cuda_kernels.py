"""CPU kernels for operations that only CUDA has. With a kernel, torch builds the autograd node that a GPU would."""

import torch

aten = torch.ops.aten
KERNELS = {}


def register():
    library = torch.library.Library("aten", "IMPL")
    for name, function in KERNELS.items():
        library.impl(name, function, "CPU")
    return library


def kernel(name):
    def note(function):
        KERNELS[name] = function
        return function

    return note


@kernel("bmm.dtype")
@kernel("bmm.dtype_out")
def product_in_a_wider_dtype(left, right, out_dtype, *, out=None):
    assert left.dtype == right.dtype and out_dtype == torch.float32
    return torch.bmm(left.float(), right.float(), out=out)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


@kernel("_thnn_fused_lstm_cell")
def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).unflatten(1, (4, -1))
    active = gates.sigmoid()
    active[:, 2] = gates[:, 2].tanh()
    admit, keep, candidate, emit = active.unbind(1)
    new_cell = keep * cell + admit * candidate
    return emit * new_cell.tanh(), new_cell, active.flatten(1)


@kernel("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(at_hidden, at_cell, cell, new_cell, workspace, has_bias):
    active = workspace.unflatten(1, (4, -1))
    admit, keep, candidate, emit = active.unbind(1)
    at_hidden = torch.zeros_like(cell) if at_hidden is None else at_hidden
    at_cell = _biased(aten.tanh_backward(at_hidden * emit, new_cell.tanh()), at_cell)
    at_active = torch.stack([at_cell * candidate, at_cell * cell, at_cell * admit, at_hidden * new_cell.tanh()], 1)
    at_gates = aten.sigmoid_backward(at_active, active)
    at_gates[:, 2] = aten.tanh_backward(at_active[:, 2], candidate)
    return at_gates.flatten(1), at_cell * keep, at_gates.flatten(1).sum(0)


@kernel("_thnn_fused_gru_cell")
def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    outer, inner = _biased(input_gates, input_bias).chunk(3, 1), _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = (outer[0] + inner[0]).sigmoid(), (outer[1] + inner[1]).sigmoid()
    candidate = (outer[2] + reset * inner[2]).tanh()
    return candidate.lerp(hidden, keep), torch.cat([reset, keep, candidate, hidden, inner[2]], 1)


@kernel("_thnn_fused_gru_cell_backward")
def gru_cell_backward(at_output, workspace, has_bias):
    reset, keep, candidate, hidden, recalled = workspace.chunk(5, 1)
    at_candidate = aten.tanh_backward(at_output * (1 - keep), candidate)
    at_reset = aten.sigmoid_backward(at_candidate * recalled, reset)
    at_keep = aten.sigmoid_backward(at_output * (hidden - candidate), keep)
    at_outer = torch.cat([at_reset, at_keep, at_candidate], 1)
    at_inner = torch.cat([at_reset, at_keep, at_candidate * reset], 1)
    return at_outer, at_inner, at_output * keep, at_outer.sum(0), at_inner.sum(0)


@kernel("cudnn_batch_norm")
def batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon):
    found = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon)
    return *found, x.new_empty(0, dtype=torch.uint8)


@kernel("cudnn_batch_norm_backward")
def batch_norm_backward(x, cotangent, weight, mean, variance, batch_mean, batch_scale, epsilon, reserve):
    statistics = mean, variance, batch_mean, batch_scale
    return aten.native_batch_norm_backward(cotangent, x, weight, *statistics, True, epsilon, [True] * 3)


def _last_axes(shape):
    return tuple(range(-len(shape), 0))


@kernel("_fused_rms_norm")
def rms_norm(x, shape, weight, epsilon):
    epsilon = torch.finfo(x.dtype).eps if epsilon is None else epsilon
    scale = (x.square().mean(_last_axes(shape), keepdim=True) + epsilon).rsqrt()
    return x * scale * (1 if weight is None else weight), scale


@kernel("_fused_rms_norm_backward")
def rms_norm_backward(cotangent, x, shape, scale, weight, wanted):
    normed, at_normed = x * scale, cotangent * (1 if weight is None else weight)
    at_input = scale * (at_normed - normed * (at_normed * normed).mean(_last_axes(shape), keepdim=True))
    return at_input, (cotangent * normed).sum_to_size(shape)


def _attention(query, key, bias, is_causal, scale):
    """The weights, the log of their denominator, and the scale of the scores."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _biased(scale * query @ key.mT, bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    return scores.softmax(-1), scores.logsumexp(-1), scale


def _attention_backward(cotangent, query, key, value, bias, is_causal, scale):
    weights, _, scale = _attention(query, key, bias, is_causal, scale)
    at_scores = aten._softmax_backward_data(cotangent @ value.mT, weights, -1, weights.dtype)
    return scale * at_scores @ key, scale * at_scores.mT @ query, weights.mT @ cotangent, at_scores


def _unused(count):
    return [torch.empty(0, dtype=torch.int64) for _ in range(count)]


@kernel("_scaled_dot_product_flash_attention")
def flash_attention(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    weights, totals, _ = _attention(query, key, None, is_causal, scale)
    return weights @ value, totals, *_unused(2), query.shape[2], key.shape[2], *_unused(3)


@kernel("_scaled_dot_product_flash_attention_backward")
def flash_attention_backward(cotangent, query, key, value, *others, scale=None):
    *_, is_causal, _, _ = others
    return _attention_backward(cotangent, query, key, value, None, is_causal, scale)[:3]


@kernel("_scaled_dot_product_efficient_attention")
def efficient_attention(query, key, value, bias, keep_totals, dropout=0.0, is_causal=False, *, scale=None):
    weights, totals, _ = _attention(query, key, bias, is_causal, scale)
    return weights @ value, totals, *_unused(2)


@kernel("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(
    cotangent, query, key, value, bias, output, totals, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    return _attention_backward(cotangent, query, key, value, bias, is_causal, scale)
