"""Reads a source as a run does: the driver plans, and a worker that has only the facts and the shards reads."""

import json

from gradmill.data.columns.numbers import to_numbers
from gradmill.data.config import DataConfig, Needs
from gradmill.data.facts import Facts
from gradmill.data.rows import cells
from gradmill.data.shards import Shard
from gradmill.data.sources import open_source

LABELLED = Needs(target=True, classes=True, indices=True)


def driver(path, needs=None, **keys):
    return open_source(DataConfig(path=str(path), **keys), needs)


def samples(path, numbers=(), shard_rows=2, needs=None, order=iter, **keys):
    """One dict for each row, or its problem. The columns in `numbers` are converted."""
    source = driver(path, needs, **keys)
    worker = open_source(source.config, facts=Facts.from_json(json.loads(json.dumps(source.describe().to_json()))))
    found = []
    for shard in order(source.plan(shard_rows)):
        for rows in worker.read(Shard.from_json(json.loads(json.dumps(shard.to_json()))), 100):
            columns = {name: cells(column) for name, column in rows.columns.items()} | {"id": rows.ids.to_pylist()}
            columns |= {name: column.to_pylist() for name, column in rows.kept.items()}
            for name in numbers:
                converted = to_numbers(rows.columns[name])
                columns[name] = [
                    converted.faults.get(row, value.tolist()) for row, value in enumerate(converted.values)
                ]
            for row in range(len(rows)):
                problem = rows.problems.get(row)
                found.append(problem[1] if problem else {name: column[row] for name, column in columns.items()})
    assert len(found) == source.count()
    return found


def saved(folder, content, name="data.csv"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name
