"""Runs a config through its source, its task and the engine, and gives the plain loop to compare with."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from gradmill.data.config import DataConfig
from gradmill.data.sources import open_source
from gradmill.engine.engine import Engine
from gradmill.tasks.config import ModelConfig, TaskConfig, data_needs
from gradmill.tasks.models.loading import load
from gradmill.tasks.task import Task


@dataclass
class Row:
    status: str
    error: str | None = None
    loss: float | None = None
    gradient: torch.Tensor | None = None
    extra: dict | None = None


class Job:
    def __init__(self, model, data, task=None, extra=(), device="cpu"):
        model, data, task = ModelConfig(**{"dtype": "float64"} | model), DataConfig(**data), TaskConfig(**task or {})
        driver = open_source(data, data_needs(model, task))
        self.facts, self.extra = driver.describe(), extra
        self.source = open_source(data, facts=self.facts)
        self.task = Task(load(model, task, device), task, data, self.facts, extra)
        driver.splitter = self.source.splitter = self.task.collator
        self.shards = driver.plan(1000)
        self.task.check(driver.head())
        self.model = self.task.model

    def run(self, window=1000):
        engine = Engine(self.model, self.task.loss, extra=self.extra)
        found, self.truncated, self.batches = [], 0, []
        for rows in (rows for shard in self.shards for rows in self.source.read(shard, window)):
            done = {}
            for indices, batch in self.task.batches(rows):
                self.batches.append(batch)
                result = engine(batch)
                for at, row in enumerate(indices):
                    extra = {name: values[at] for name, values in result.extra.items()}
                    done[row] = Row(
                        result.status[at],
                        result.error[at],
                        float(result.loss[at]),
                        result.gradient[at].cpu().clone(),
                        extra,
                    )
            assert not done.keys() & rows.problems.keys()
            found += [done.get(row) or Row(*rows.problems[row]) for row in range(len(rows))]
            self.truncated += rows.truncated
        return found


def assert_matches(row, model, loss, tolerance=1e-9):
    """One row against plain autograd on `loss`, parameter by parameter."""
    assert row.status == "ok", row.error
    named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    expected = torch.autograd.grad(loss, [parameter for _, parameter in named], materialize_grads=True)
    assert abs(row.loss - loss.item()) <= tolerance * abs(loss.item())
    floor = 1e-3 * max(gradient.norm() for gradient in expected)  # some are zero but for rounding, as a key's bias
    for (name, _), gradient, got in zip(named, expected, row.gradient.split([g.numel() for g in expected])):
        assert (got - gradient.flatten()).norm() <= tolerance * max(gradient.norm(), floor), name


def parquet(folder, name="data.parquet", **columns):
    columns = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in columns.items()}
    pq.write_table(pa.table(columns), folder / name)
    return str(folder / name)


def built(name, **arguments):
    return {"build": {"_target_": f"tests.tasks.user_code.{name}", **arguments}}
