"""Real runs in every form, with every extra column and with rows that have a status."""

import numpy as np
import pytest
import torch

from gradmill.engine.results import Losses
from gradmill.spec import EXTRAS
from tests.extraction.helpers import POISON, changed, extract_in_process, job, plain_loop, save_table

FAILED = {0: POISON, 7: np.inf} | dict.fromkeys(range(20, 23), np.nan)  # the last part has no good row


def loss_with_tokens(model, batch):
    output = model(batch["x"])
    tokens = (output - batch["y"][:, None]) ** 2
    return Losses(tokens.mean(1), output, tokens=tokens, token_mask=torch.ones_like(tokens, dtype=torch.bool))


@pytest.fixture(scope="session", params=["full", "sketch", "norm", "full, float64", "full, snappy", "sketch, zstd"])
def run_folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("downstream")
    form, _, variant = request.param.partition(", ")
    save_table(folder / "train.parquet", 23, cells=FAILED, source=["web", None, "book"] * 7 + ["web"] * 2)
    config = changed(
        job(folder),
        data__keep=["source"],
        task__kind="custom",
        task__loss=f"{__name__}.loss_with_tokens",
        gradient__form=form,
        gradient__dim=16,
        output__dtype="float64" if variant == "float64" else "float32",
        output__compression=variant if variant in ("snappy", "zstd") else "none",
        output__extra=[name for name in EXTRAS if (name, form) != ("token_gradient", "full")],
    )
    extract_in_process(config)
    (folder / "run" / ".part-00003.parquet.0123456789abcdef.tmp").write_bytes(b"PAR1 from a killed writer")
    return folder / "run"


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """The folder that the docs' snippets expect, the source table's ids, and a plain loop's gradients."""
    folder = tmp_path_factory.mktemp("example")
    ids = [f"{row:03d}" for row in range(30)]
    save_table(folder / "train.parquet", 30, cells={4: np.nan}, id=ids)
    config = changed(job(folder), data__id="id", output__path=str(folder / "runs/first"), output__dtype="float32")
    extract_in_process(config)
    return folder, np.array(ids), plain_loop(config)
