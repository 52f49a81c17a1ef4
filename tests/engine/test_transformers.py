import pytest
import torch

from tests.engine.reference import assert_exact, build, tolerance_for
from tests.engine.transformers_zoo import GROUPED_EXPERTS, OTHERS, REQUIRED

MODELS = REQUIRED | OTHERS


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_every_form_matches_a_plain_loop(name, dtype):
    case = build(MODELS[name], dtype)
    assert_exact(case, tolerance_for(case, dtype))


def test_experts_in_one_grouped_product():
    case = build(GROUPED_EXPERTS, torch.float32)
    assert_exact(case, tolerance_for(case, torch.float32))
