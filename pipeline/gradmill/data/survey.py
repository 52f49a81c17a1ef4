"""One pass over the ids, labels and kept columns, which settles the facts that all workers share."""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from gradmill.data.columns.ids import Repeats, conformed, id_type, typed, widened
from gradmill.data.columns.kept import KeptType
from gradmill.data.columns.labels import LabelSurvey
from gradmill.data.config import DataConfig, Needs, columns_of
from gradmill.data.facts import Facts
from gradmill.data.rows import InputRows
from gradmill.errors import Refusal
from gradmill.schemas import decode_schema, encode_schema

# Rows, a function that names each of them, and whether their cells are all text, as in a CSV file.
Block = tuple[InputRows, Callable[[int], str], bool]
Scan = Callable[[list[str]], Iterator[Block]]

ID = "sample_id"


def survey(
    scan: Scan, config: DataConfig, needs: Needs, label: str | None, previous: Facts | None, layout: str
) -> dict[str, Any]:
    """`layout` is `single` for one file or a built dataset, `tables` or `images`."""
    id_column = None if config.id is None else str(config.id)
    types = {ID: pa.null()}
    exact_kept = previous is None or previous.exact_kept
    kept = {name: KeptType(name, exact_kept) for name in config.keep}
    labels, repeats = LabelSurvey(config, needs), Repeats()
    missing: list[str] = []
    wanted = columns_of([id_column, label, config.keep])
    for rows, place, spelled in scan(wanted) if wanted else ():
        if label is not None:
            labels.add(rows, label, place)
        for kept_type in kept.values():
            kept_type.add(rows)
        if id_column is not None:
            # In a folder of CSV files they stay text, so that a later file may hold any id.
            array = typed(rows.columns[id_column], spelled and layout == "single")
            types[ID] = widened(types[ID], pa.string() if spelled and array.type != pa.int64() else id_type(array))
            ids = _id_texts(rows, id_column, spelled)
            for row in [row for row, text in enumerate(ids) if not text.strip()][: 3 - len(missing)]:
                missing.append(place(row) + (f" ({rows.problems[row][1]})" if row in rows.problems else ""))
            repeats.add(ids)
    if missing:
        raise Refusal(f"data.id column {id_column!r} is empty in {' and '.join(missing)}. Every sample needs an id.")
    if id_column is None:
        types[ID] = pa.int64() if layout == "single" else pa.string()
    elif hashes := repeats.hashes():
        _refuse_repeats(scan, id_column, hashes)
    types |= {name: kept_type.type for name, kept_type in kept.items()}
    schema = pa.schema({name: pa.string() if kind == pa.null() else kind for name, kind in types.items()})
    if previous and decode_schema(previous.schema).names == schema.names:
        schema = _unchanged(decode_schema(previous.schema), schema, types)
    earlier = previous.classes if previous else None
    return {
        "schema": encode_schema(schema),
        "exact_kept": exact_kept,
        **labels.settle(earlier, folders=layout == "images"),
    }


def _id_texts(rows: InputRows, column: str, spelled: bool) -> list[str]:
    array = typed(rows.columns[column], False)
    if pa.types.is_floating(array.type):
        array = pa.array(array.to_numpy(zero_copy_only=False), from_pandas=True)  # NaN is missing
    if id_type(array) == pa.int64():
        array = array.cast(pa.int64())
    return [text or "" for text in conformed(array, pa.string(), spelled).to_pylist()]


def _refuse_repeats(scan: Scan, column: str, hashes: set[int]) -> None:
    first: dict[str, str] = {}
    examples: dict[str, str] = {}
    for rows, place, spelled in scan([column]):
        for row, text in enumerate(_id_texts(rows, column, spelled)):
            if text in first:
                examples.setdefault(text, f"{text!r} is in {first[text]} and {place(row)}")
            elif hash(text) in hashes:
                first[text] = place(row)
        if len(examples) >= 3:
            break
    if examples:
        raise Refusal(
            f"data.id column {column!r} repeats ids: {'; '.join(list(examples.values())[:3])}. "
            "Make them unique, or unset data.id to number the rows."
        )


def _unchanged(old: pa.Schema, new: pa.Schema, seen: dict[str, pa.DataType]) -> pa.Schema:
    """The types of a run that has parts already, if the data still fits them."""
    for before, now in zip(old, new):
        if widened(before.type, seen[now.name]) != before.type:
            raise Refusal(
                f"The run stores {before.name} as {before.type}, and the data now needs {now.type}. "
                "Give the column its earlier type, or start over with output.overwrite=true."
            )
    return old
