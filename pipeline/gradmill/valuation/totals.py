"""`totals/`: the finished values, summed by the groups of one column or of several crossed ones."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradmill.valuation.folder import TOTALS, VALUES, ScoresFolder

CROSS = " × "


def write_totals(folder: ScoresFolder, crossings: list[tuple[str, ...]]) -> None:
    """One table for all the columns, so a group is named by its value as text."""
    for index, columns in enumerate(crossings):
        sums = _sums(folder, columns)
        keys = sums.columns[: len(columns)]
        if len(keys) > 1:
            keys = [pc.binary_join_element_wise(*(key.fill_null("(none)") for key in keys), CROSS)]
        totals = {"column": pa.repeat(CROSS.join(columns), len(sums)), "group": keys[0]}
        totals |= {name: sums[name] for name in ("rows", "self_influence", "value") if name in sums.column_names}
        if "value" in totals:
            totals |= _mean_and_error(sums)
        order = "value" if "value" in totals else "self_influence"
        folder.write_table(TOTALS, index, pa.table(totals).sort_by([(order, "descending")]))


def _sums(folder: ScoresFolder, columns: tuple[str, ...]) -> pa.Table:
    """The groups' keys, and then their sums."""
    sums, center = None, None
    for part in filter(len, folder.read_table(VALUES)):
        keys = {f"key {at}": part[name].cast(pa.string()) for at, name in enumerate(columns)}
        terms = {"rows": np.ones(len(part), dtype=np.int64), "self_influence": part["self_influence"]}
        if "value" in part.column_names:
            # Squares are taken around a typical value, so that a large mean does not drown the spread.
            values = part["value"].to_numpy()
            center = np.median(values) if center is None else center
            terms |= {"value": values, "offset": values - center, "square": (values - center) ** 2}
        table = pa.concat_tables([*([] if sums is None else [sums]), pa.table(keys | terms)])
        found = table.group_by(list(keys), use_threads=False).aggregate([(name, "sum") for name in terms])
        sums = pa.table({name: found[name] for name in keys} | {name: found[f"{name}_sum"] for name in terms})
    assert sums is not None
    return sums


def _mean_and_error(sums: pa.Table) -> dict[str, pa.Array]:
    """A group of one row has no standard error."""
    rows, value, offset, square = (sums[name].to_numpy() for name in ("rows", "value", "offset", "square"))
    variance = np.maximum(square - offset**2 / rows, 0) / np.maximum(rows - 1, 1)
    return {"mean_value": pa.array(value / rows), "standard_error": pa.array(np.sqrt(variance / rows), mask=rows < 2)}
