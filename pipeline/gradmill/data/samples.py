"""The work that is done one sample at a time: decoding images, and the user's transform."""

import random
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradmill.data.columns import images
from gradmill.data.columns.names import Sample
from gradmill.data.columns.numbers import parse
from gradmill.data.facts import Facts
from gradmill.data.files import DataFile
from gradmill.data.rows import WINDOW_BYTES, InputRows, cells, from_samples, size_of
from gradmill.errors import is_resource_error
from gradmill.status import Status
from gradmill.targets import explain


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(value)


@contextmanager
def seeded(value: int = 0) -> Iterator[None]:
    """Makes the user's code draw the same numbers on every worker, and leaves the generators as they were."""
    import torch

    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed(value)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def prepared(
    rows: InputRows,
    facts: Facts,
    transform: Callable[[dict[str, Any]], Any] | None,
    table: DataFile | None,
    empty_as_nan: bool,
) -> Iterator[InputRows]:
    """The rows with images decoded and the transform applied, a few at a time since both can swell them."""
    columns = {name: cells(column) for name, column in rows.columns.items()}
    for name in columns.keys() & set(facts.spelled_numbers if transform else ()):
        columns[name] = list(map(_number_or_text, columns[name]))
    for name, column in columns.items() if transform and empty_as_nan else ():
        columns[name] = [np.nan if cell is None else cell for cell in column]
    ids, start = rows.ids.to_pylist(), 0
    while start < rows.count:
        samples: list[Mapping[str, Any]] = []
        nbytes = 0
        with seeded():
            while nbytes < WINDOW_BYTES // 4 and (row := start + len(samples)) < rows.count:
                sample = {name: column[row] for name, column in columns.items()}
                if row not in rows.problems:
                    _decode(sample, facts.images, table, rows, row)
                if transform and row not in rows.problems:
                    seed(zlib.crc32(str(ids[row]).encode()))
                    sample = _transformed(sample, transform, facts.spelled_numbers, rows, row)
                samples.append({} if row in rows.problems else sample)
                nbytes += size_of(samples[-1])
        block = rows[start : start + len(samples)]
        block.columns, block.nbytes = from_samples(samples), nbytes
        start += len(samples)
        yield block


def _decode(sample: dict[str, Any], names: list[str], table: DataFile | None, rows: InputRows, row: int) -> None:
    for name in names:
        try:
            sample[name] = images.decode(sample[name], table)
        except ValueError as error:  # a failing disk or object store is an OSError, and the shard is tried again
            rows.reject(row, Status.BAD_INPUT, f"column {name!r}: {error}")


def _transformed(
    sample: dict[str, Any], transform: Callable[..., Any], numeric: list[str], rows: InputRows, row: int
) -> dict[str, Any]:
    read: set[str] = set()
    try:
        result = transform(Sample(sample, read))
    except Exception as error:
        if is_resource_error(error):
            raise
        faults = (_fault(name, cell, name in numeric) for name, cell in sample.items() if name in read)
        fault = next(filter(None, faults), "")
        rows.reject(row, Status.BAD_INPUT if fault else Status.ERROR, f"{fault}data.transform raised {explain(error)}")
        return {}
    if not isinstance(result, Mapping):
        rows.reject(row, Status.ERROR, f"data.transform returned a {type(result).__name__}, and must return a dict")
        return {}
    return {str(name): value for name, value in result.items()}


def _fault(name: str, cell: Any, numeric: bool) -> str:
    """What is wrong with a cell that a failing transform has read, which is then the data's fault."""
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return f"column {name!r} is empty, and "
    is_word = numeric and isinstance(cell, str) and not cell.isdigit()
    return f"column {name!r} holds {cell[:40]!r}, which is not a number, and " if is_word else ""


def _number_or_text(cell: Any) -> Any:
    try:
        return cell if not isinstance(cell, str) or (cell[:1] == "0" and cell[1:2].isdigit()) else parse(cell)
    except ValueError:
        return cell
