"""A question with several answers, as one sequence of tokens for each. The label is the index of the right one."""

from collections.abc import Mapping

import numpy as np

from gradmill.data.rows import InputRows, is_sequence
from gradmill.tasks.batching.batch import TARGET, Fields
from gradmill.tasks.batching.token_ids import Tokens
from gradmill.tasks.batching.tokens import Row, TokenEncoder


class ChoiceEncoder(TokenEncoder):
    def fields(self, rows: InputRows, by_role: Mapping[int, Row]) -> Fields:
        """A question's choices are padded to its longest. Only questions of one shape share a batch."""
        return Fields(super().fields(rows, by_role).values)

    def _encode(self, row: Row) -> Tokens:
        listed = {role: cell for role, cell in row.items() if role != TARGET and is_sequence(cell)}
        counts = set(map(len, listed.values()))
        if len(counts) != 1 or not (count := counts.pop()) or not ("pair" in listed or is_sequence(row["input"][0])):
            raise ValueError(
                "a multiple choice needs data.input to be a question and a list of answers, "
                "or a list of token ids for each choice"
            )
        if np.max(label := np.asarray(row[TARGET])) >= count:
            raise ValueError(f"the label {label} is outside the question's choices, 0 to {count - 1}")
        choices = []
        for choice in range(count):
            own = {"input": row["input"]} | {role: cell[choice] for role, cell in listed.items()}
            choices.append(self._finished(self._source(own), own))
        longest = max(len(tokens["input_ids"]) for tokens in choices)
        padded = {key: np.full((count, longest), self._filler(key)) for key in choices[0]}
        for choice, tokens in enumerate(choices):
            for key, values in tokens.items():
                padded[key][choice, : len(values)] = values
        return padded | {TARGET: label}
