"""Models on which per-sample gradient tools go wrong. Each function builds one case."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, rnn
from torch.utils.checkpoint import checkpoint

from tests.engine.reference import Case

ZOO = {}
B = 5


def case(make):
    ZOO[make.__name__] = make
    return make


class Net(nn.Module):
    """Named parts, and a function of them."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def cross_entropy(model, batch):
    inputs = [value for name, value in batch.items() if name != "y"]
    return F.cross_entropy(model(*inputs), batch["y"], reduction="none")


def classifier(model, *shape, rows=B, **flags):
    return Case(model, cross_entropy, {"x": torch.randn(rows, *shape), "y": torch.randint(3, (rows,))}, **flags)


def padded(model, lengths=(4, 6, 2, 6, 3), left=False, key="ids", **flags):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    values = torch.randint(1, 11, mask.shape) * mask if key == "ids" else torch.randn(*mask.shape, 4)
    return Case(model, cross_entropy, {key: values, "mask": mask, "y": torch.randint(3, (len(lengths),))}, **flags)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def pooled(*layers):
    return nn.Sequential(*layers, Net(lambda _, x: x.tanh().flatten(2).mean(2)))


def masked_mean(hidden, mask):
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@case
def batch_of_one():
    return classifier(mlp(), 4, rows=1)


@case
def convolutions():
    first = nn.Conv2d(4, 6, 3, groups=2, dilation=2, padding=2, padding_mode="reflect")
    rest = nn.Conv2d(6, 6, (3, 2), stride=(2, 1), padding=(1, 0), groups=6), nn.Conv2d(6, 3, 3, padding="same")
    return classifier(pooled(first, nn.GroupNorm(2, 6), nn.PReLU(6), *rest), 4, 7, 8)


@case
def transposed_convolutions():
    first = nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2)
    second = nn.ConvTranspose2d(6, 3, (2, 3), dilation=(2, 1), stride=(1, 3), output_padding=(1, 2))
    return classifier(pooled(first, nn.InstanceNorm2d(6, affine=True), second), 4, 3, 4)


@case
def convolutions_in_one_and_three_dimensions():
    volume = nn.Sequential(nn.Conv3d(2, 4, 2, padding=1), nn.AvgPool3d(2), nn.Flatten(2), nn.BatchNorm1d(4))
    return classifier(pooled(volume, nn.Conv1d(4, 4, 3, stride=2), nn.ConvTranspose1d(4, 3, 2)), 2, 3, 4, 4)


@case
def channels_last_frames():
    def run(m, x):
        frames = x.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        return m.norm(m.conv(frames)).tanh().mean((2, 3)).view(len(x), -1, 3).sum(1)

    return classifier(Net(run, conv=nn.Conv2d(2, 3, 3), norm=nn.BatchNorm2d(3)), 3, 2, 5, 5)


def residual_block(width):
    def run(m, x):
        out = m.layers(x)
        out += x
        return out.relu_()

    conv = [nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2)]
    norm = [nn.BatchNorm2d(width) for _ in range(2)]
    return Net(run, layers=nn.Sequential(conv[0], norm[0], nn.ReLU(inplace=True), conv[1], norm[1]))


@case
def max_pooling_with_ties_then_a_view():
    def run(m, x):
        pooled = m.pool(m.second(m.pool(m.first(x).relu())).clamp(max=0.1))
        return m.head(pooled.view(len(x), -1))

    layers = {"first": nn.Conv2d(1, 8, 3), "second": nn.Conv2d(8, 9, 2), "head": nn.Linear(36, 3)}
    model = classifier(Net(run, pool=nn.MaxPool2d(2, 2), **layers), 1, 12, 12)
    model.batch["x"][:, :, :6] = 0  # equal maxima: the first must get the gradient
    return model


@case
def resnet():
    stem = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)
    return classifier(nn.Sequential(*stem, residual_block(6), residual_block(6), *head), 3, 9, 9)


@case
def in_place_on_views():
    def run(m, x):
        hidden = m.first(x).relu_().clone()
        hidden[:, 0] *= m.gain
        return m.last(hidden).sum(1)

    return classifier(Net(run, first=nn.Linear(4, 6), last=nn.Linear(6, 3), gain=torch.ones(6)), B, 4, slow=True)


@case
def module_twice_and_under_two_names():
    layer = nn.Linear(4, 4)
    return classifier(Net(lambda m, x: m.c(m.b(m.a(m.a(x).tanh()).tanh())), a=layer, b=layer, c=nn.Linear(4, 3)), 4)


@case
def tied_embedding():
    model = Net(lambda m, ids, mask: masked_mean(m.head(m.embed(ids).tanh()), mask), embed=nn.Embedding(100, 40))
    model.head = nn.Linear(40, 100)
    model.head.weight = model.embed.weight
    return padded(model)


@case
def tied_by_transposing_and_penalized():
    return classifier(Net(lambda m, x: ((x @ m.w).tanh() @ m.w.T + m.w.square().sum(1))[:, :3], w=torch.randn(4, 6)), 4)


def embedding_net(**options):
    return Net(lambda m, ids, mask: masked_mean(m.embed(ids).tanh(), mask), embed=nn.Embedding(11, 3, **options))


@case
def embedding_with_padding_index():
    return padded(embedding_net(padding_idx=3, sparse=True), left=True)


@case
def embedding_scaled_by_frequency():
    return padded(embedding_net(scale_grad_by_freq=True), lengths=(9, 12, 7, 12, 3), engine_only=True)


def bags(mode, weighted=False, **flags):
    def run(m, ids, mask):
        weights = (1 + ids[mask]).to(m.bag.weight.dtype) if weighted else None
        return m.bag(ids[mask] % 4, mask.sum(1).cumsum(0) - mask.sum(1), weights)

    return padded(Net(run, bag=nn.EmbeddingBag(6, 3, mode=mode, padding_idx=2)), **flags)


ZOO["bag_mean"] = lambda: bags("mean")
ZOO["bag_weighted_sum"] = lambda: bags("sum", weighted=True)
ZOO["bag_max"] = lambda: bags("max", slow=True)


@case
def lookups_by_indexing():
    def run(m, ids, mask):
        return masked_mean(m.a[-ids].flatten(2) * m.b.index_select(0, ids.flatten()).view(*ids.shape, 4), mask)

    return padded(Net(run, a=torch.randn(11, 2, 2), b=torch.randn(11, 4)))


@case
def bare_parameters():
    def run(m, x):
        tokens = torch.cat([m.token.expand(len(x), -1, -1), m.other.repeat(len(x), 1, 1), x], 1) + m.places[:, :7]
        scores = torch.einsum("btd,dk->btk", (tokens - m.centre).tanh(), m.mix) / m.temperature
        return (scores * (tokens @ m.query)[..., None].softmax(1)).sum(1) * m.gain.exp()

    shapes = {"token": (1, 1, 4), "other": (1, 1, 4), "places": (1, 9, 4), "centre": (4,), "mix": (4, 3), "query": (4,)}
    parts = {name: torch.randn(shape) for name, shape in shapes.items()}
    return classifier(Net(run, **parts, temperature=torch.tensor(2.0), gain=torch.zeros(()), unused=mlp()), B, 4)


@case
def masks_over_shared_values():
    def run(m, x):
        chosen = torch.where(x > 0, m.high, m.low) + m.filled.masked_fill(x > 0.5, 0)
        return torch.addcmul(m.shift, m.gain, x + chosen, value=2).tanh() - m.shift / (2 + x.tanh())

    return classifier(Net(run, **{name: torch.randn(3) for name in ("high", "low", "filled", "shift", "gain")}), 3)


@case
def weights_on_the_left_and_by_head():
    def run(m, x):
        heads = torch.einsum("bth,hk->bthk", (m.left @ x.mT).mT, m.columns[:, 1:3])
        return torch.einsum("bthd,hde->be", heads.tanh(), m.heads)

    return classifier(Net(run, left=torch.randn(3, 4), columns=torch.randn(3, 5), heads=torch.randn(3, 2, 3)), B, 4)


@case
def frozen_halves():
    model = mlp()
    model[0].weight.requires_grad_(False)
    model[2].bias.requires_grad_(False)
    return classifier(model, 4)


@case
def bidirectional_lstm():
    model = Net(lambda m, x: m.head(m.rnn(x)[0].mean(1)), head=nn.Linear(12, 3))
    model.rnn = nn.LSTM(4, 6, num_layers=2, bidirectional=True, batch_first=True)
    return classifier(model, B, 4)


@case
def packed_gru():
    def run(m, steps, mask):
        packed = rnn.pack_padded_sequence(m.first(steps), mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
        outputs, last = m.rnn(packed)
        return m.head(rnn.pad_packed_sequence(outputs, batch_first=True)[0].sum(1) + last.transpose(0, 1).flatten(1))

    parts = {"first": nn.Linear(4, 4), "rnn": nn.GRU(4, 3, bidirectional=True), "head": nn.Linear(6, 3)}
    return padded(Net(run, **parts), key="steps")


@case
def attention_sequence_first():
    def run(m, steps, mask):
        x = m.first(steps.transpose(0, 1))
        x = m.own(x, x, x, key_padding_mask=~mask)[0]
        memory = x.tanh()
        return m.head(masked_mean(m.cross(x, memory, memory, key_padding_mask=~mask)[0].transpose(0, 1), mask))

    own, cross = nn.MultiheadAttention(8, 2), nn.MultiheadAttention(8, 2, add_bias_kv=True)
    model = Net(run, first=nn.Linear(4, 8), own=own, cross=cross, head=nn.Linear(8, 3))
    return padded(model, lengths=(4, 5, 2, 5, 3), key="steps")


@case
def transformer_encoder():
    def run(m, ids, mask):
        return m.head(masked_mean(m.norm(m.encoder(m.embed(ids), src_key_padding_mask=~mask)), mask))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    return padded(Net(run, embed=nn.Embedding(11, 8), encoder=encoder, norm=nn.RMSNorm(8), head=nn.Linear(8, 3)))


@case
def parametrized():
    symmetric = nn.Linear(4, 4)
    parametrize.register_parametrization(symmetric, "weight", Net(lambda _, w: w.triu() + w.triu(1).T))
    first = parametrizations.weight_norm(nn.Conv1d(2, 4, 3)), nn.Flatten(), symmetric, nn.Tanh()
    rest = parametrizations.spectral_norm(nn.Linear(4, 4)), parametrizations.orthogonal(nn.Linear(4, 3))
    return classifier(nn.Sequential(*first, *rest), 2, 3)


class SquaredErrorInNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, target):
        ctx.error = output.detach().cpu().numpy() - np.eye(3)[target.cpu().numpy()]
        return output.new_tensor((ctx.error**2).sum(1))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, cotangent):
        ctx.error *= 2 * cotangent.cpu().numpy()[:, None]  # uses up what it kept
        return cotangent.new_tensor(vars(ctx).pop("error")), None


class ScaledProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.scale = scale
        return scale * x @ weight

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, cotangent):
        x, weight = ctx.saved_tensors
        return None, ctx.scale * cotangent @ weight.T, ctx.scale * x.T @ cotangent


@case
def function_as_loss():
    found = classifier(mlp(), 4)
    found.loss = lambda model, batch: SquaredErrorInNumPy.apply(model(batch["x"]), batch["y"])
    return found


@case
def function_on_each_sample():
    def loss(model, batch):
        pairs = zip(model(batch["x"]).split(1), batch["y"].split(1))
        return torch.stack([SquaredErrorInNumPy.apply(*pair).sum() for pair in pairs])

    return Case(mlp(), loss, classifier(None, 4).batch)


@case
def function_as_layer():
    model = Net(lambda m, x: ScaledProduct.apply(0.5, m.first(x), m.w), first=nn.Linear(4, 6), w=torch.randn(6, 3))
    return classifier(model, 4, slow=True)


def checkpointed(reentrant):
    def run(m, x):
        def block(hidden):
            return ScaledProduct.apply(1.0, m.block(hidden)[:, [2, 0, 1]], m.w.exp())

        return checkpoint(block, m.first(x), use_reentrant=reentrant)

    block = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.GELU(), mlp())
    model = Net(run, first=nn.Linear(4, 4), block=block, w=torch.randn(3, 3))
    return classifier(model, 4, slow=True, engine_only=reentrant)


ZOO["checkpoint_reentrant"] = lambda: checkpointed(True)
ZOO["checkpoint_not_reentrant"] = lambda: checkpointed(False)


@case
def branches():
    def run(m, x):
        hidden, out = m.first(x), x.new_zeros(len(x), 3)
        for branch, chosen in ((m.a, x[:, 0] > 0), (m.b, x[:, 0] <= 0), (m.never, x[:, 0] > 99)):
            if chosen.any():
                out[chosen] = branch(hidden[chosen])
        return out

    return classifier(Net(run, first=nn.Linear(4, 4), a=mlp(), b=mlp(), never=mlp()), 4, rows=7)


@case
def sorted_batch():
    def run(m, x):
        order = x[:, 0].argsort()
        return m.last(m.inner(m.first(x)[order])[order.argsort()])

    return classifier(Net(run, first=nn.Linear(4, 4), inner=mlp(), last=nn.Linear(3, 3)), 4)


@case
def ragged_rows():
    def run(m, steps, mask):
        return torch.stack([part.mean(0) for part in m.inner(steps[mask]).split(mask.sum(1).tolist())])

    return padded(Net(run, inner=mlp()), lengths=(1, 7, 4, 5, 3), key="steps")


@case
def siamese():
    return classifier(Net(lambda m, x: torch.mul(*m.inner(torch.cat([x, x.flip(1)])).chunk(2)), inner=mlp()), 4)


@case
def loop_over_samples():
    return classifier(Net(lambda m, x: torch.stack([m.inner(row) for row in x]), inner=mlp()), 4)


@case
def operations_without_rules():
    def run(m, x):
        spectrum = torch.fft.rfft(m.first(x)) * torch.view_as_complex(m.filter)
        return m.pair(torch.fft.irfft(spectrum), x) + torch.cdist(x, m.centres)

    parts = {"filter": torch.randn(3, 2), "centres": torch.randn(3, 4)}
    return classifier(Net(run, first=nn.Linear(4, 4), pair=nn.Bilinear(4, 4, 3), **parts), 4, slow=True)


@case
def compiled():
    return classifier(torch.compile(mlp(), backend="aot_eager"), 4, engine_only=True)


@case
def gradient_hooks():
    def run(m, x):
        hidden = m.first(x)
        hidden.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        return m.inner(hidden)

    model = Net(run, first=nn.Linear(4, 4), inner=mlp())
    model.inner[2].weight.register_hook(lambda gradient: gradient / gradient.norm())
    model.inner[0].register_full_backward_hook(lambda _, inputs, outputs: (2 * inputs[0],))
    return classifier(model, 4, slow=True)


@case
def complex_activations():
    def run(m, x):
        return torch.fft.irfft(torch.complex(m.real(x), m.imaginary(x)), 3).abs()

    return classifier(Net(run, real=nn.Linear(4, 2), imaginary=nn.Linear(4, 2)), 4)


@case
def sparse_input():
    return classifier(Net(lambda m, x: m.head(x.relu().to_sparse()), head=nn.Linear(4, 3)), 4, slow=True)


def graph_network(mix, nodes):
    """Edge weights and a table of nodes are learned. With few nodes, each edge belongs to one sample."""
    edges = torch.tensor([[0, 1, 2, 3, 3, 4, 4], [1, 0, 3, 2, 4, 0, 0]])

    def run(m, chosen):
        adjacency = torch.sparse_coo_tensor(edges.to(chosen.device), m.weights, (5, 5), check_invariants=True)
        return torch.sparse.mm(mix(adjacency), m.table)[chosen]

    model = Net(run, weights=torch.rand(7), table=torch.randn(5, 3))
    return Case(model, cross_entropy, {"nodes": torch.tensor(nodes), "y": torch.randint(3, (len(nodes),))}, slow=True)


ZOO["sparse_graph"] = lambda: graph_network(lambda a: a, [0, 3, 4])
ZOO["sparse_graph_with_a_node_twice"] = lambda: graph_network(lambda a: a, [0, 3, 3, 2])
ZOO["sparse_graph_attention"] = lambda: graph_network(lambda a: torch.sparse.softmax(a, 1), [0, 3, 4])
ZOO["sparse_graph_of_two_hops"] = lambda: graph_network(lambda a: torch.sparse.mm(a, a), [3, 3, 1])


@case
def cell_in_a_long_loop():
    """More steps than the engine keeps apart."""

    def run(m, ids):
        state = None
        for step in ids.unbind(1):
            state = m.cell(m.embed(step), state)
        return state

    model = Net(run, embed=nn.Embedding(5, 2), cell=nn.RNNCell(2, 3))
    return Case(model, cross_entropy, {"steps": torch.randint(5, (2, 70)), "y": torch.randint(3, (2,))})


@case
def empty_parameter():
    run = lambda m, x: m.head(x) + x[:, :0] @ m.nothing  # noqa: E731
    return classifier(Net(run, nothing=torch.zeros(0, 3), head=nn.Linear(4, 3)), 4)


@case
def saturated():
    def loss(model, batch):
        return F.softplus(-model(batch["x"]).sum((1, 2)) - batch["margin"])

    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    return Case(model, loss, {"x": torch.randn(B, 2, 4), "margin": torch.tensor([0.0, 15, 30, 45, 60])})


@case
def dead_units_and_fresh_adapter():
    def run(m, x):
        return m.head((m.first(x) - 99 * (x[:, :1] > 0)).relu() + m.down(x) @ (m.up - m.up.detach()))

    return classifier(
        Net(run, first=nn.Linear(4, 6), down=nn.Linear(4, 2), up=torch.ones(2, 6), head=nn.Linear(6, 3)), 4
    )
