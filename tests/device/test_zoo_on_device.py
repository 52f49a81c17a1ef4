import pytest
import torch

from tests.device import stand_in
from tests.engine.reference import assert_exact, build, tolerance_for
from tests.engine.test_head import language_case
from tests.engine.transformers_zoo import REQUIRED
from tests.engine.zoo import ZOO

MODELS = ZOO | REQUIRED | {"fused_head": lambda: language_case(True)}
# The stand-in has no sparse tensors, and a parameter loses its hooks when it moves there.
for name in ("embedding_with_padding_index", "sparse_input", "gradient_hooks", "compiled"):
    del MODELS[name]


@pytest.mark.parametrize("name", MODELS)
@stand_in.in_own_process
def test_every_form_matches_a_plain_loop(name):
    case = build(MODELS[name], torch.float32, "sim:0")
    assert_exact(case, tolerance_for(case, torch.float32))
