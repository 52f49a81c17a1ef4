"""The zoo on one device of the stand-in, and one model on several."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradmill
from tests.device import stand_in
from tests.engine.reference import assert_exact, build, tolerance_for
from tests.engine.test_head import language_case
from tests.engine.transformers_zoo import REQUIRED
from tests.engine.zoo import ZOO, Net, ScaledProduct

MODELS = ZOO | {"gpt2": REQUIRED["gpt2"], "fused_head": lambda: language_case(True)}
# The stand-in has no sparse tensors and no compiler, and a parameter loses its hooks when it moves there.
LEFT_OUT = "sparse", "embedding_with_padding_index", "compiled", "gradient_hooks"


@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith(LEFT_OUT)])
@stand_in.in_own_process
def test_sketches_norms_and_full_gradients_match_a_plain_loop(name):
    case = build(MODELS[name], torch.float32, "sim:0")
    assert_exact(case, tolerance_for(case, torch.float32), forms=["sketch"])


def spread(model, ids):
    """The tied embedding is used on both devices, and the last weight has no rule."""
    hidden = model.first(model.embed(ids)).tanh().to(model.second.weight.device)
    hidden = model.norm(model.second(hidden) + model.third(hidden))
    logits = ScaledProduct.apply(1.0, hidden.mean(1), model.last) @ model.embed.weight.to(hidden.device).T
    return F.cross_entropy(logits, ids[:, 0].to(logits.device), reduction="none")


@pytest.mark.parametrize("devices", [("sim:0", "sim:1"), ("cpu", "sim:0"), ("sim:0", "cpu")], ids="+".join)
@stand_in.in_own_process
def test_a_model_on_two_devices_gives_the_same_rows(devices):
    torch.manual_seed(0)
    layers = {name: nn.Linear(8, 8) for name in ("first", "second", "third")}
    model = Net(None, embed=nn.Embedding(11, 8), **layers, norm=nn.LayerNorm(8), last=torch.randn(8, 8))
    ids, forms = torch.randint(11, (4, 3)), ("full", "sketch", "norm")
    expected = [gradmill.Engine(model, spread, form=form)(ids) for form in forms]

    model.to(devices[1])
    for layer in (model.embed, model.first):
        layer.to(devices[0])
    for form, right in zip(forms, expected):
        found = gradmill.Engine(model, lambda m, ids: spread(m, ids.to(devices[0])), form=form)(ids)
        torch.testing.assert_close(found.param_norms.cpu(), right.param_norms, rtol=1e-5, atol=0)
        if form != "norm":
            torch.testing.assert_close(found.gradient.cpu(), right.gradient)


class Overwriting(torch.autograd.Function):
    """As fused kernels do, it writes its result over its cotangent, which a later layer's piece still holds."""

    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.mul_(3)


def overwritten(model, x):
    return (Overwriting.apply(model[0](x)) + model[1](x)).sin().sum(1)


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@stand_in.in_own_process
def test_a_waiting_piece_is_reduced_before_a_function_can_overwrite_it(device):
    model, x = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), torch.randn(3, 4)
    cotangents = (3 * model[0](x) + model[1](x)).cos().norm(dim=1).detach()
    found = gradmill.Engine(model.to(device), overwritten, form="norm")(x).param_norms.cpu().float()
    torch.testing.assert_close(found[:, [1, 3]], torch.stack([3 * cotangents, cotangents], 1))
