"""The type of a kept column. Text becomes numbers only if each can be written back as it was typed."""

import pyarrow as pa
import pyarrow.compute as pc

from gradmill.data.columns.ids import conformed, typed, widened, without_empty_texts
from gradmill.data.rows import InputRows


class KeptType:
    """Is shown every block of the column `name`. Unless it is `exact`, any numerals become numbers."""

    def __init__(self, name: str, exact: bool) -> None:
        self._name, self._exact = name, exact
        self._type = pa.null()
        self._whole_styles: set[str] = set()  # `2` and `2.0` are one number, so a column of both stays text

    @property
    def type(self) -> pa.DataType:
        is_lossy = pa.types.is_floating(self._type) and self._whole_styles not in ({"2"}, {"2.0"}, set())
        return pa.string() if is_lossy else self._type

    def add(self, rows: InputRows) -> None:
        column = rows.columns[self._name]
        if self._name in rows.as_typed:
            kind = self._spelled_type(rows.as_typed[self._name], column)
        else:
            kind = typed(column, spelled=False).type
        self._type = widened(self._type, kind)

    def _spelled_type(self, texts: pa.Array, standard: pa.Array) -> pa.DataType:
        kind = typed(standard, spelled=True).type
        if kind in (pa.null(), pa.string()) or not self._exact:
            return kind
        if not pc.replace_substring(texts, ",", ".").equals(standard):  # it had thousands separators
            return pa.string()
        spellings = without_empty_texts(standard).drop_null()
        if kind == pa.int64():
            is_exact_as_float = pc.max(pc.utf8_length(spellings)).as_py() < 16
            self._whole_styles.add("2" if is_exact_as_float else "too long")
            return kind
        for text in spellings.unique().to_pylist():
            shortest = repr(float(text))
            if text != shortest and f"{text}.0" != shortest:
                return pa.string()
            if shortest.endswith(".0"):
                self._whole_styles.add("2.0" if text == shortest else "2")
        return kind


def kept_cells(rows: InputRows, name: str, kind: pa.DataType) -> pa.Array:
    is_spelled = name in rows.as_typed
    column = rows.as_typed[name] if is_spelled and kind == pa.string() else rows.columns[name]
    return conformed(column, kind, is_spelled)
