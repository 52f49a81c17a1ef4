"""`data.template`: a format string over columns, which makes the input text."""

from string import Formatter
from typing import Any

from gradmill.data.columns.numbers import parse
from gradmill.data.rows import InputRows, cells
from gradmill.errors import Refusal
from gradmill.status import Status

TEMPLATE = "data.template"  # the name of the column that it makes


class Template:
    """A field is a column's whole name, so unlike in Python it may hold dots and spaces."""

    def __init__(self, text: str) -> None:
        cure = "Write each column as {name}, and a brace itself as {{ or }}."
        try:
            self._parts = list(Formatter().parse(str(text)))
        except ValueError as error:
            raise Refusal(f"data.template is not a format string: {error}. {cure}") from None
        self.columns = list(dict.fromkeys(name for _, name, _, _ in self._parts if name is not None))
        if not self.columns or "" in self.columns:
            raise Refusal(f"data.template has no column's name where it needs one. {cure}")
        self.text_columns = [name for _, name, style, _ in self._parts if name and not style]

    def fill(self, rows: InputRows) -> None:
        """Adds the column of texts. A row with a gap gets a status, since `None` is not what its author wrote."""
        columns = {name: cells(rows.columns[name]) for name in self.columns}
        texts: list[str | None] = []
        for row in range(rows.count):
            try:
                texts.append(self._text({name: column[row] for name, column in columns.items()}))
            except ValueError as error:
                texts.append(None)
                rows.reject(row, Status.BAD_INPUT, str(error))
        rows.columns[TEMPLATE] = texts

    def _text(self, sample: dict[str, Any]) -> str:
        pieces = []
        for literal, name, style, conversion in self._parts:
            pieces.append(literal)
            if name is None:
                continue
            cell = sample[name].tolist() if hasattr(sample[name], "tolist") else sample[name]
            if cell is None or cell != cell:
                raise ValueError(f"column {name!r} is empty")
            try:
                pieces.append(_formatted(Formatter().convert_field(cell, conversion), style or ""))
            except (ValueError, TypeError) as error:
                raise ValueError(f"column {name!r} does not fit data.template: {error}") from None
        return "".join(pieces)


def _formatted(cell: Any, style: str) -> str:
    """A CSV file's numbers are text, and a style such as `.2f` needs the number."""
    is_for_numbers = style.endswith((*"deEfFgGn%", ","))
    return format(parse(cell) if is_for_numbers and isinstance(cell, str) else cell, style)
