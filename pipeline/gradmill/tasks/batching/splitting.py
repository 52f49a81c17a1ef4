"""`data.truncate=split`: cuts a document's tokens into pieces that fit the model."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from gradmill.data.config import DataConfig
from gradmill.data.rows import InputRows
from gradmill.errors import Refusal
from gradmill.spec import IGNORED
from gradmill.tasks.batching.batch import LABELS
from gradmill.tasks.batching.token_ids import Tokens
from gradmill.tasks.batching.tokens import Row, TokenEncoder
from gradmill.tasks.config import TaskConfig

_NONE = np.zeros(0, np.int64)


class SplittingEncoder(TokenEncoder):
    """It encodes a whole document, without truncating it, and then cuts it up."""

    def __init__(
        self, config: DataConfig, task: TaskConfig, model: nn.Module, tokenizer: Any, warn: Callable[[str], None]
    ) -> None:
        super().__init__(config, task, model, tokenizer, warn)
        if self.limit is None:
            raise Refusal("data.truncate=split needs data.max_length, since this model does not state its limit.")
        fewest = 2 if task.kind == "causal_lm" else 1 + sum(map(len, self._special_tokens))
        if self.limit < fewest:
            raise Refusal(f"data.max_length is {self.limit}, and data.truncate=split needs at least {fewest} here.")
        self.piece_length = self.limit

    def pieces(self, rows: InputRows, by_role: Mapping[int, Row]) -> dict[int, list[Tokens]]:
        """Of each document that can be used. The others are rejected."""
        return self._encode_each(rows, by_role, self._cut_up)

    def _cut_up(self, row: Row) -> list[Tokens]:
        if "pair" in row:
            raise Refusal("data.truncate=split cannot split a pair of texts. Join them with data.template.")
        tokens = self._unchecked(row)
        if len(tokens["input_ids"]) <= self.piece_length:
            return [self._finished(tokens, row)]
        pieces = list(self._causal_pieces(tokens) if LABELS in tokens else self._classified_pieces(tokens))
        for piece in pieces:
            if "position_ids" in piece:  # they start again from 0, as they do in a piece that has none
                piece["position_ids"] = np.minimum(piece["position_ids"], np.arange(len(piece["input_ids"])))
        return [self._finished(piece, row) for piece in pieces]

    def _causal_pieces(self, tokens: Tokens) -> Iterator[Tokens]:
        """A piece starts with the last token of the one before, from which it predicts the next.

        Before tokens that count, it keeps half a piece of those that do not, such as a prompt's, or all that fit.
        """
        predicting = np.flatnonzero(tokens[LABELS] != IGNORED)  # the positions whose next token counts
        start, length = 0, self.piece_length
        while len(predicting):
            context = max(length // 2 - 1, length - 2 - (predicting[-1] - predicting[0]))
            start = max(start, predicting[0] - context)
            piece = {key: values[start : start + length] for key, values in tokens.items()}
            yield piece | {LABELS: np.append(piece[LABELS][:-1], IGNORED)}
            start += length - 1
            predicting = predicting[np.searchsorted(predicting, start) :]

    def _classified_pieces(self, tokens: Tokens) -> Iterator[Tokens]:
        """Each has the special tokens that stand around the whole text."""
        ids, (opening, closing) = tokens["input_ids"], self._special_tokens
        first = len(opening) if np.array_equal(ids[: len(opening)], opening) else 0
        end = len(ids) - len(closing) if np.array_equal(ids[len(ids) - len(closing) :], closing) else len(ids)
        room = self.piece_length - first - (len(ids) - end)
        for start in range(first, end, room):
            places = np.r_[:first, start : min(start + room, end), end : len(ids)]
            yield {key: values[places] for key, values in tokens.items()}

    @cached_property
    def _special_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Those that the tokenizer puts before a text, and those after it."""
        if self.tokenizer is None:
            return _NONE, _NONE
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        ids, own = np.array(encoded["input_ids"]), np.flatnonzero(np.equal(encoded["special_tokens_mask"], 0))
        return ids[: own[0]], ids[own[-1] + 1 :]
