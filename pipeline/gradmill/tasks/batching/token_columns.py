"""Which columns a model that reads tokens is given, and in which role."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from gradmill.data.columns.names import plain
from gradmill.data.columns.optional import CHAT_COLUMNS, OPTIONAL_COLUMNS, TOKEN_COLUMNS
from gradmill.data.rows import Column, InputRows, cells, is_sequence
from gradmill.errors import Refusal
from gradmill.tasks.batching.chat import is_chat
from gradmill.tasks.batching.token_ids import is_null, is_text
from gradmill.tasks.config import TEXT_KINDS


def token_rows(rows: InputRows, inputs: Any, target: Any, kind: str, beside_ids: bool) -> dict[int, dict[str, Any]]:
    """Each usable row's cells by their role. With `beside_ids`, token ids bring the columns that go with them."""
    roles = _roles(inputs, target, kind)
    named = {role: _cells(rows.columns[name]) for role, name in roles.items()}
    free = {plain(name): name for name in rows.columns if name not in roles.values() and plain(name) not in roles}
    # Such columns describe `input_ids`, if there is a column of that name, and never a prompt with its completion.
    beside_ids &= "input_ids" not in free and (kind == "seq2seq" or roles.keys().isdisjoint({"target", "chosen"}))
    wanted = OPTIONAL_COLUMNS if beside_ids else CHAT_COLUMNS
    optional = {name: _cells(rows.columns[free[name]]) for name in wanted if name in free}
    found = {}
    for row in rows.usable():
        found[row] = {role: column[row] for role, column in named.items()}
        has_ids = not (is_text(found[row]["input"]) or is_chat(found[row]["input"]))
        for name, column in optional.items():
            if not is_null(column[row]) and (name in CHAT_COLUMNS or (has_ids and is_sequence(column[row]))):
                found[row][name] = column[row]
    return found


def _roles(inputs: Any, target: Any, kind: str) -> dict[str, str]:
    if isinstance(inputs, Mapping):
        known = {"text_pair": "pair", "1": "pair"} | {name: name for name in (*CHAT_COLUMNS, *TOKEN_COLUMNS)}
        roles = {known.get(key, "input"): name for key, name in inputs.items()}
    else:
        inputs = [inputs] if isinstance(inputs, str) else inputs
        roles = dict(zip(["input", "pair"], inputs))
    is_valid = len(roles) == len(inputs) and "input" in roles
    if kind in TEXT_KINDS:
        is_valid &= "pair" not in roles
        if kind == "preference":
            if not isinstance(target, list) or len(target) != 2:
                raise Refusal("For task.kind=preference, data.target is two columns, as in [chosen, rejected].")
            roles["chosen"], roles["rejected"] = target
        elif target is not None:
            roles["labels" if target == "labels" and kind == "causal_lm" else "target"] = target
    if not is_valid or not all(isinstance(name, str) for name in roles.values()):
        raise Refusal(
            "For a model that reads tokens, data.input is one column of text, chat messages or token ids; two "
            "columns of text for a classifier of pairs; or a mapping of input_ids, attention_mask, token_type_ids "
            "and position_ids. A language model's data.target is one column. data.transform can join columns."
        )
    return roles


def _cells(column: Column) -> list[Any]:
    """Arrow gives every struct the fields of all, as nulls, which a chat template would write out."""
    if isinstance(column, pa.Array) and "struct" in str(column.type):
        return list(map(_without_nulls, cells(column)))
    return cells(column)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
