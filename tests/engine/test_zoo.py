import pytest
import torch

from tests.engine.reference import assert_exact, build, tolerance_for
from tests.engine.zoo import ZOO


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("name", ZOO)
def test_every_form_matches_a_plain_loop(name, dtype):
    case = build(ZOO[name], dtype)
    assert_exact(case, tolerance_for(case, dtype))
