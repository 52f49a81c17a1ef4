"""Turns rows into the fields of a task's batches."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from torch import nn

from gradmill.data.columns.names import match, require_columns, roles
from gradmill.data.config import DataConfig, columns_of
from gradmill.data.facts import Facts
from gradmill.data.rows import InputRows, Problem, cells
from gradmill.data.split_source import PIECE
from gradmill.errors import Refusal
from gradmill.status import Status
from gradmill.tasks.batching.batch import TARGET, Fields
from gradmill.tasks.batching.choices import ChoiceEncoder
from gradmill.tasks.batching.features import Features
from gradmill.tasks.batching.pairs import PairEncoder
from gradmill.tasks.batching.splitting import SplittingEncoder
from gradmill.tasks.batching.token_columns import token_rows
from gradmill.tasks.batching.token_ids import Tokens
from gradmill.tasks.batching.tokens import TokenEncoder
from gradmill.tasks.config import TEXT_KINDS, TaskConfig, data_needs
from gradmill.tasks.models.inspection import has_head, is_tokenizer


class Collator:
    def __init__(
        self,
        config: DataConfig,
        facts: Facts,
        task: TaskConfig,
        model: nn.Module,
        processor: Any,
        warn: Callable[[str], None],
    ) -> None:
        self.config, self.kind, self.needs = config, task.kind, data_needs(None, task)
        self.input, self.target = facts.input, facts.target
        tokenizer = processor if is_tokenizer(processor) else None
        self.features = Features(config, facts.classes, model, None if tokenizer else processor)
        reads_tokens = tokenizer is not None or getattr(model, "main_input_name", None) == "input_ids"
        # The user's own loss gets columns as they are, unless the config names one as the text.
        names_text = tokenizer is not None and config.input is not None and not isinstance(config.input, Mapping)
        self.has_choices = task.kind == "classification" and has_head(model, "MultipleChoice")
        self._tags_tokens = task.kind == "classification" and has_head(model, "TokenClassification")
        self.tokens: TokenEncoder | None = None
        if config.splits_documents:
            self._require_one_text(reads_tokens)
            self.tokens = SplittingEncoder(config, task, model, tokenizer, warn)
        elif task.kind in TEXT_KINDS or (reads_tokens and (names_text or not self.needs.all_columns)):
            encoder = PairEncoder if task.kind == "preference" else ChoiceEncoder if self.has_choices else TokenEncoder
            self.tokens = encoder(config, task, model, tokenizer, warn)
        self.outputs: int | None = None  # the model's number of classes, once it has run
        self.read: set[str] | None = None  # the columns that the user's own loss reads, once it has run

    def fields(self, rows: InputRows) -> Fields:
        """Rejects the rows that cannot be used."""
        if self.config.transform:
            self._find_columns(rows)
        if self.needs.all_columns:
            fields = Fields() if self.tokens is None else self._token_fields(self.tokens, rows)
            fields.values |= self._every_column(rows)
            return fields
        if self.tokens is None:
            fields = Fields(self.features.inputs(rows, self.input))
        else:
            fields = self._token_fields(self.tokens, rows)
        if self.target is not None and self.kind not in TEXT_KINDS and TARGET not in fields.values:
            fields.values[TARGET] = self.features.target(rows, self.target, self.kind, self.outputs)
        return fields

    def split(self, rows: InputRows) -> dict[int, list[Tokens]]:
        """The pieces of each document that can be used. It rejects the others."""
        assert isinstance(self.tokens, SplittingEncoder)
        if not rows.usable():
            return {}
        if self.config.transform:
            self._find_columns(rows)
        return self.tokens.pieces(rows, token_rows(rows, self.input, self.target, self.kind, beside_ids=True))

    def text_of(self, piece: Tokens) -> str | np.ndarray:
        """Its ids, if there is no tokenizer."""
        tokenizer = self.tokens and self.tokens.tokenizer
        return tokenizer.decode(piece["input_ids"]) if tokenizer else piece["input_ids"]

    def input_keys(self, batch: Mapping[str, Any]) -> list[str]:
        if self.tokens is not None:
            return ["input_ids"]
        if not self.needs.all_columns:
            return [key for key in batch if key != TARGET]
        aside = columns_of([self.target, self.config.id])
        return columns_of(self.input) or [key for key in batch if key not in aside]

    def target_keys(self) -> list[str]:
        return columns_of(self.target) if self.needs.all_columns else [TARGET]

    def _require_one_text(self, reads_tokens: bool) -> None:
        obstacles = {
            f"task.kind={self.kind}, whose target belongs to the whole input": self.kind in ("seq2seq", "preference"),
            "a loss that reads the columns by itself": self.needs.all_columns,
            "a model that chooses among answers": self.has_choices,
            "a model that tags each token": self._tags_tokens,
            "a model that reads no tokens": not (reads_tokens or self.kind in TEXT_KINDS),
        }
        if obstacle := next((text for text, applies in obstacles.items() if applies), None):
            raise Refusal(
                "data.truncate=split is for task.kind=causal_lm, or for a text with one target, and not for "
                f"{obstacle}. Set it to end, start or none, or split the samples beforehand."
            )

    def _token_fields(self, encoder: TokenEncoder, rows: InputRows) -> Fields:
        """The encoder also gets labels that depend on the tokens: one for each token, or the index of a choice."""
        if self.config.splits_documents:
            return encoder.fields_of({row: rows.columns[PIECE][row] for row in rows.usable()}, rows.count)
        labels = None
        if self._tags_tokens or self.has_choices:
            labels = self.features.target(rows, self.target, self.kind, self.outputs)
        by_role = token_rows(rows, self.input, self.target, self.kind, beside_ids=not self.needs.all_columns)
        if labels is not None:
            by_role = {row: given | {TARGET: labels[row]} for row, given in by_role.items()}
        return encoder.fields(rows, by_role)

    def _find_columns(self, rows: InputRows) -> None:
        """Only its result shows which columns a transform makes."""
        names, place = [name for name in rows.columns if name != PIECE], "The result of data.transform"
        if self.input is None:
            self.input, self.target = roles(self.config, self.needs, names, place)
            require_columns(columns_of([self.input, self.target]), names, place)
        wanted = columns_of([self.input, self.target])
        found = match(wanted, names, place)
        rows.columns |= {
            name: rows.columns[names[found[name]]] if name in found else [None] * rows.count for name in wanted
        }

    def _every_column(self, rows: InputRows) -> dict[str, Any]:
        """Each column by its name. A gap in one that the loss does not read costs no row."""
        values: dict[str, Any] = {}
        targets, inputs = columns_of(self.target), columns_of(self.input)
        for name, column in rows.columns.items():
            is_used = name in targets or (name in inputs and self.tokens is None) or name in (self.read or ())
            if self.read is not None and not is_used:
                continue
            alone = replace(rows, problems={})
            if isinstance(column, list | pa.StructArray) and any(isinstance(cell, Mapping) for cell in cells(column)):
                values[name] = cells(column)  # such as a detector's annotations
                for row in (row for row, cell in enumerate(values[name]) if cell is None and is_used):
                    rows.reject(row, Status.BAD_INPUT, f"column {name!r} is empty")
                continue
            if name in targets:
                values[name] = self.features.target(alone, name, self.kind, None)
            else:
                values[name] = self.features.input(alone, name, first=name == self.input, may_be_empty=True)
            if name not in targets and _is_text(alone.problems, rows):
                values[name] = cells(column)
            elif is_used:
                rows.problems |= alone.problems | rows.problems
        return values


def _is_text(problems: dict[int, Problem], rows: InputRows) -> bool:
    """Whether no row of a column could be read as numbers, and not just because all are empty."""
    faults = [problems.get(row, (Status.OK, ""))[1] for row in rows.usable()]
    return all(faults) and any("not a number" in fault for fault in faults)
