"""The columns of a run, and a block of rows on its way to them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from gradmill.errors import Refusal
from gradmill.spec import form_named
from gradmill.status import Status

GROUP_BYTES = 32 << 20  # keeps a row group far below the 2^31 values at which readers' list offsets overflow
GROUP_ROWS = 1 << 17
MAX_WIDTH = 2**31 - 1


def make_schema(
    id_type: pa.DataType, dtype: str, form: str, extra: Sequence[str] = (), copied: Sequence[pa.Field] = ()
) -> pa.Schema:
    number = pa.from_numpy_dtype(np.dtype(dtype))
    vector, kind = pa.list_(number), form_named(form)
    columns = [("sample_id", id_type), ("loss", number), ("grad_norm", number)]
    columns += [("gradient", vector)] if kind.has_gradient else []
    columns += [("status", pa.string()), ("error", pa.string())]
    columns += [(name, pa.list_(vector) if name == "token_gradient" and kind.is_sketched else vector) for name in extra]
    return pa.schema([*columns, *((column.name, _portable(column.type)) for column in copied)])


def _portable(kind: pa.DataType) -> pa.DataType:
    """The nearest type that every reader takes, with the same values."""
    if pa.types.is_dictionary(kind):
        return _portable(kind.value_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_portable(kind.value_type))
    return {pa.float16(): pa.float32(), pa.null(): pa.string(), pa.string_view(): pa.string()}.get(kind, kind)


@dataclass
class OutputRows:
    """Consecutive rows. Whatever the arrays hold in a row whose status is not `ok`, it is stored as null."""

    columns: Mapping[str, pa.Array | pa.ChunkedArray]  # sample_id, and what is copied as it is
    loss: np.ndarray
    norm: np.ndarray
    gradient: np.ndarray | None
    status: Sequence[str]
    error: Sequence[str | None]
    extra: Mapping[str, Sequence[np.ndarray | None]] = field(default_factory=dict)

    def groups(self, schema: pa.Schema) -> Iterator[tuple[pa.Table, np.ndarray | None, np.ndarray]]:
        """Row groups of a bounded size: the table, with nulls for the gradient; the gradient; which rows are ok."""
        valid = np.array([status == Status.OK for status in self.status], dtype=bool)
        for rows in self._cuts():
            ok = valid[rows]
            known = {name: column[rows] for name, column in self.columns.items()}
            known |= {"loss": pa.array(self.loss[rows], mask=~ok), "grad_norm": pa.array(self.norm[rows], mask=~ok)}
            known["status"] = pa.array(self.status[rows], pa.string())
            known["error"] = pa.array(self.error[rows], pa.string())
            known |= {name: _lists(cells[rows], ok, schema.field(name).type) for name, cells in self.extra.items()}
            if self.gradient is not None:
                known["gradient"] = pa.nulls(len(ok), schema.field("gradient").type)
            table = pa.table([known[column.name].cast(column.type) for column in schema], schema=schema)
            yield table, None if self.gradient is None else self.gradient[rows], ok

    def _cuts(self) -> Iterator[slice]:
        count = len(self.status)
        sizes = np.full(count, 0 if self.gradient is None else self.gradient.shape[1] * self.gradient.itemsize)
        for cells in self.extra.values():
            sizes += np.array([0 if cell is None else cell.nbytes for cell in cells], dtype=np.int64)
        ends = np.cumsum(sizes)
        start = 0
        while start < count:
            fitting = int(np.searchsorted(ends, ends[start] - sizes[start] + GROUP_BYTES, side="right"))
            stop = min(max(fitting, start + 1), start + GROUP_ROWS)
            yield slice(start, stop)
            start = stop


def _lists(cells: Sequence[np.ndarray | None], valid: np.ndarray, kind: pa.ListType) -> pa.Array:
    present = valid & np.array([cell is not None for cell in cells])
    arrays = [cell for cell, keep in zip(cells, present) if keep and cell is not None]
    if not arrays:
        return pa.nulls(len(cells), kind)
    if (longest := max(array.size for array in arrays)) > MAX_WIDTH:
        raise Refusal(
            f"A sample has {longest:,} numbers in a column of output.extra, and a row holds at most {MAX_WIDTH:,}. "
            "Leave that column out, or lower data.max_length."
        )
    nested = pa.types.is_list(kind.value_type)
    values = pa.array(np.concatenate([array.reshape(-1) for array in arrays]))
    if nested:
        values = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, arrays[0].shape[-1], dtype=np.int32), values)
    offsets = np.zeros(len(cells) + 1, dtype=np.int32)
    offsets[1:][present] = [len(array) if nested else array.size for array in arrays]
    return pa.ListArray.from_arrays(np.cumsum(offsets, dtype=np.int32), values, mask=pa.array(~present))
