from math import prod

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradmill import Engine, Refusal, head_cross_entropy
from gradmill.engine import head
from gradmill.engine.reduce import costs
from tests.engine.reference import Case, assert_exact, build
from tests.engine.zoo import Net

WORDS = 700


def plain(hidden, weight, bias, labels, scale=1.0, cap=None):
    logits = F.linear(hidden, weight, bias) * scale
    return F.cross_entropy((cap * (logits / cap).tanh() if cap else logits).mT, labels, reduction="none")


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(head, "_CPU_BLOCK", 1)


@pytest.mark.parametrize("options", [{}, {"scale": 0.3}, {"scale": 2.0, "cap": 3.0}])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_losses_and_plain_gradients_equal_those_of_whole_logits(options, dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((3, 30, 8), (WORDS, 8), (WORDS,))]
    labels = torch.randint(WORDS, (3, 30)).masked_fill(torch.rand(3, 30) < 0.2, -100)
    found, expected = (function(*inputs, labels, **options) for function in (head_cross_entropy, plain))
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(found)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, weights), torch.autograd.grad(expected, inputs, weights)
    )


def language_case(tied, width=8, cap=9.0):
    def loss(model, batch):
        # One sample alone is the reference, and takes the plain route.
        function = plain if len(batch["ids"]) == 1 else head_cross_entropy
        labels = batch["ids"].roll(1, 1).masked_fill(~batch["counted"], -100)
        tokens = function(model.embed(batch["ids"]).tanh(), model.head.weight, model.head.bias, labels, 0.7, cap)
        return tokens.sum(1) / batch["counted"].sum(1)

    model = Net(None, embed=nn.Embedding(WORDS, width), head=nn.Linear(width, WORDS))
    if tied:
        model.head.weight = model.embed.weight
    counted = torch.arange(7) >= torch.tensor([0, 3, 6, 1])[:, None]
    return Case(model, loss, {"ids": torch.randint(20, (4, 7)) * 35, "counted": counted})


@pytest.mark.parametrize("path", ["convolving", "forming"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)], ids=str)
def test_its_rule_matches_a_plain_loop(dtype, tolerance, tied, path, monkeypatch):
    monkeypatch.setattr(costs, "forming", lambda _: float("inf") if path == "convolving" else -1e30)
    assert_exact(build(lambda: language_case(tied), dtype), tolerance)


@pytest.mark.parametrize("tied", [False, True])
def test_a_short_batch_keeps_its_exponentials_and_is_as_exact(tied, monkeypatch):
    monkeypatch.setattr(head._Head, "residuals", lambda *_: pytest.fail("the logits were computed again"))
    case = build(lambda: language_case(tied, width=12, cap=None), torch.float64)
    case.engine_only = True  # `grad` checks a row by the head's plain backward pass
    assert_exact(case, 1e-9)


def test_the_logits_never_exist_whole():
    case = build(lambda: language_case(True), torch.float32)
    engine = Engine(case.model, case.loss, form="sketch")
    engine(case.batch)
    with torch.profiler.profile(record_shapes=True) as profile:
        engine(case.batch)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    samples = case.batch.row_count  # the sketch has a sign for each word
    assert any(shape[-1:] == [256] for shape in shapes)
    assert not any(WORDS in shape[1:] and prod(shape) > samples * WORDS for shape in shapes)


def test_a_confident_token_keeps_its_small_gradient_in_half_precision():
    weight = torch.eye(4).bfloat16()
    hidden = (30 * weight[:1])[None].requires_grad_()
    loss = head_cross_entropy(hidden, weight, None, torch.zeros(1, 1).long())
    loss.sum().backward()
    other = torch.tensor(-30.0).exp()
    torch.testing.assert_close(loss[0, 0], 3 * other, rtol=1e-5, atol=0)
    torch.testing.assert_close(hidden.grad[0, 0].float(), torch.tensor([-3, 1, 1, 1]) * other, rtol=1e-2, atol=0)


def test_a_label_outside_the_vocabulary_is_refused():
    with pytest.raises(Refusal, match="label 9 is outside"):
        head_cross_entropy(torch.ones(1, 1, 2), torch.ones(4, 2), None, torch.tensor([[9]]))
