"""Runs with gradients of a test's own choosing, written by the real writer."""

import numpy as np
import pyarrow as pa

from gradmill.schemas import encode_schema
from gradmill.stages.executor import InProcess
from gradmill.store.folder import Folder
from gradmill.store.ledger import Ledger
from gradmill.store.lock import Lock
from gradmill.store.manifest import Manifest, Parameter
from gradmill.store.parts import part_name
from gradmill.store.rows import OutputRows, make_schema
from gradmill.store.writer import PartFormat, PartWriter
from gradmill.valuation.scoring import Scoring


def write_run(path, gradients, *, part_rows=50, ids=None, loss=None, failed=(), kept=None, **manifest_keys):
    """`gradients` needs only a length, a shape, a dtype and slicing, so a large one can be made up as it is written."""
    (count, width), dtype = gradients.shape, str(gradients.dtype)
    columns = {"sample_id": np.arange(count) if ids is None else ids, **(kept or {})}
    columns = {name: pa.array(cells) for name, cells in columns.items()}
    loss = (np.linspace(0.1, 2, count) if loss is None else loss).astype(dtype)
    status = ["non_finite" if row in failed else "ok" for row in range(count)]
    keys = {"kind": "extraction", "form": "full", "layout": [Parameter("fc.weight", (width,), 0, width)]}
    manifest = Manifest(width=width, dtype=dtype, keep=list(kept or ()), **keys | manifest_keys)
    copied = [pa.field(name, columns[name].type) for name in manifest.keep]
    schema = make_schema(columns["sample_id"].type, dtype, manifest.form, copied=copied)
    manifest.schema = encode_schema(schema)
    folder = Folder(path)
    with Lock(folder) as lock:
        ledger = Ledger(folder, manifest, lock)
        for index, start in enumerate(range(0, count, part_rows)):
            span = slice(start, start + part_rows)
            block = gradients[span]
            norms = np.linalg.norm(block.astype(np.float64), axis=1).astype(dtype)
            cells = {name: column[span] for name, column in columns.items()}
            block = None if manifest.form == "norm" else block
            with PartWriter(folder, part_name((index,)), "", PartFormat(schema, width, dtype)) as writer:
                writer.write(OutputRows(cells, loss[span], norms, block, status[span], [None] * len(norms)))
                ledger.add(writer.commit())
        ledger.finish()
    return str(path)


def run_scoring(config, executor=None):
    return Scoring(config, executor or InProcess(device="cpu")).produce().scores


def random_gradients(seed, count, width, dtype="float64"):
    """Correlated columns, and rows of very different sizes, as real gradients have."""
    mixing = np.random.default_rng(width).normal(size=(width, width)) / np.arange(1, width + 1)[:, None]
    random = np.random.default_rng(seed)
    return (random.normal(size=(count, width)) @ mixing * random.lognormal(size=(count, 1))).astype(dtype)


def reference(train, query, method="influence", damping=2.0, moment="plain"):
    """The [train, queries] scores and the self-influences, straight from their definitions."""
    train, query = train.astype(np.float64), query.astype(np.float64)
    norms = np.linalg.norm(train, axis=1)
    if method == "dot":
        return train @ query.T, norms**2
    if method == "cosine":
        return train @ query.T / np.outer(norms, np.linalg.norm(query, axis=1)), norms**2
    second = (train.T / (norms if moment == "balanced" else 1)) @ train / len(train)
    inverse = np.linalg.inv(second + damping * np.linalg.eigvalsh(second).mean() * np.eye(len(second)))
    return train @ inverse @ query.T, np.einsum("ij,ij->i", train @ inverse, train)
