"""Text, chat messages and token ids, as the tokens that a model reads and those that count towards its loss."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from torch import nn

from gradmill.data.columns.optional import UNSUPPORTED_COLUMNS
from gradmill.data.config import DataConfig
from gradmill.data.rows import InputRows
from gradmill.errors import Refusal
from gradmill.spec import IGNORED
from gradmill.status import Status
from gradmill.tasks.batching import limits
from gradmill.tasks.batching.batch import DECODER_LABELS, LABELS, TARGET, Fields
from gradmill.tasks.batching.chat import ChatTemplate, is_chat, messages_of
from gradmill.tasks.batching.token_ids import Tokens, aligned, as_ids, extended, is_blank, is_null, is_packed, is_text
from gradmill.tasks.config import TaskConfig
from gradmill.tasks.models.inspection import has_head, takes

Row = Mapping[str, Any]  # one sample's cells, by their role
Encoding = TypeVar("Encoding")

_CHARACTERS_PER_TOKEN = 200  # far more than any token has; a text is cut there first, so that huge ones cost little


class _NothingCounts(ValueError):
    pass


class TokenEncoder:
    def __init__(
        self, config: DataConfig, task: TaskConfig, model: nn.Module, tokenizer: Any, warn: Callable[[str], None]
    ) -> None:
        self.config, self.task, self.tokenizer, self.warn = config, task, tokenizer, warn
        self.limit = limits.length_limit(config.max_length, model, tokenizer)
        self.vocabulary = limits.table_size(model, "get_input_embeddings")
        self.predicted = limits.table_size(model, "get_output_embeddings") or self.vocabulary
        self.highest_position = limits.highest_position(model)
        self.takes_positions = takes(model, "position_ids")
        # An encoder that gives rewards reads a prompt and its answer as a pair, with a separator between them.
        self.reads_pairs = has_head(model, "SequenceClassification") and bool(getattr(tokenizer, "sep_token", None))
        self.unsupported = [name for name in UNSUPPORTED_COLUMNS if name == "shift_labels" or takes(model, name)]
        pad = getattr(getattr(model, "config", None), "pad_token_id", None)
        # Masks come from lengths, never from ids, so the padding token may be the end-of-text token, or any other.
        self.pad = pad if isinstance(pad, int) and 0 <= pad < (self.vocabulary or pad + 1) else 0
        self._cut = False
        if tokenizer is not None:
            tokenizer.truncation_side = "left" if config.truncate == "start" else "right"
        if config.add_eos and getattr(tokenizer, "eos_token_id", None) is None:
            raise Refusal("data.add_eos needs a tokenizer with an end-of-text token.")

    def fields(self, rows: InputRows, by_role: Mapping[int, Row]) -> Fields:
        return self.fields_of(self._encode_each(rows, by_role, self._encode), rows.count)

    def fields_of(self, samples: Mapping[int, Tokens], count: int) -> Fields:
        keys = dict.fromkeys(["input_ids", *(key for sample in samples.values() for key in sample)])
        values = {key: [samples.get(row, {}).get(key) for row in range(count)] for key in keys}
        return Fields(values, {key: self._filler(key) for key in keys})

    def _encode_each(
        self, rows: InputRows, by_role: Mapping[int, Row], encode: Callable[[Row], Encoding]
    ) -> dict[int, Encoding]:
        """A row that cannot be encoded is rejected."""
        samples = {}
        for position, row in by_role.items():
            self._cut = False
            try:
                for role, value in row.items():
                    if is_null(value):
                        raise ValueError(f"the {role} is empty")
                samples[position] = encode(row)
            except Refusal:
                raise
            except ValueError as error:
                status = Status.NO_TARGET if isinstance(error, _NothingCounts) else Status.BAD_INPUT
                rows.reject(position, status, str(error))
            rows.truncated += self._cut
        return samples

    def _filler(self, key: str) -> int:
        if key.endswith("input_ids"):
            return self.pad
        return IGNORED if key.endswith((LABELS, TARGET)) else 0

    def _encode(self, row: Row) -> Tokens:
        return self._finished(self._unchecked(row), row)

    def _unchecked(self, row: Row) -> Tokens:
        for name in self.unsupported:
            if name in row:
                raise Refusal(
                    f"The column {name} would change the model's loss, and task.kind={self.task.kind} does not pass "
                    "it on. Drop it in data.transform, or pass it to the model in a task.loss of your own."
                )
        if self.task.kind == "causal_lm":
            return self._causal(row)
        tokens = self._source(row)
        if self.task.kind == "seq2seq":
            tokens[DECODER_LABELS] = self._decoder_labels(row["target"])
        return tokens

    def _source(self, row: Row) -> Tokens:
        """The input of a classifier or an encoder, whose special tokens survive truncation."""
        value = row["input"]
        if is_blank(value):
            raise ValueError("the text is empty")
        if is_chat(value):
            return self._window({"input_ids": self._template(row).tokens(messages_of(value, "user"))})
        if not is_text(value):
            return self._window(aligned(as_ids(value), row, with_labels=False))
        texts = [self._shortened(str(row[role])) for role in ("input", "pair") if role in row]
        encoded = self._tokenizer()(*texts, verbose=False)
        if self._exceeds(len(encoded["input_ids"])):
            encoded = self.tokenizer(*texts, truncation=True, max_length=self.limit)
        beside = {key: source[key] for key, source in (("token_type_ids", encoded), (TARGET, row)) if key in source}
        return aligned(np.array(encoded["input_ids"], np.int64), beside, with_labels=False)

    def _decoder_labels(self, target: Any) -> np.ndarray:
        labels = self._ids(target, "text_target")
        labels = labels[: np.flatnonzero(labels != IGNORED).max(initial=-1) + 1]
        if not len(labels) or is_blank(target):
            raise _NothingCounts("the target is empty")
        if is_text(target) and self._exceeds(len(labels)):
            return self._ids(target, "text_target", truncation=True, max_length=self.limit)
        return self._window({"input_ids": labels})["input_ids"]

    def _causal(self, row: Row) -> Tokens:
        tokens = self._window(self._joined(row))
        tokens[LABELS] = np.append(tokens[LABELS][1:], IGNORED)
        if (tokens[LABELS] == IGNORED).all():
            cause = "truncation" if self._cut else "the first token, which nothing predicts"
            raise _NothingCounts(f"no token counts towards the loss, after {cause}")
        return tokens

    def _joined(self, row: Row) -> Tokens:
        """The input and its completion, if it has one. Each token that counts is its own label."""
        value, target = row["input"], row.get("target", row.get("labels"))
        if is_blank(value if target is None else target):
            raise _NothingCounts(f"the {'text' if target is None else 'completion'} is empty")
        if is_chat(value) or is_chat(target):
            prompt = messages_of(value, "user")
            completion = [] if target is None else messages_of(target, "assistant")
            ids, counted = self._template(row).encode(prompt + completion, len(prompt) if completion else 0)
            return {"input_ids": ids, LABELS: np.where(counted, ids, IGNORED)}
        if "labels" in row and not is_text(target):
            return aligned(self._ids(value), row, with_labels=True)
        tokens = aligned(self._ids(value), {role: row[role] for role in row if role != "labels"}, with_labels=True)
        if target is not None:
            tokens = self._completed(tokens, value, target)
        if self.config.add_eos and tokens["input_ids"][-1:].tolist() != [self.tokenizer.eos_token_id]:
            tokens = extended(tokens, np.array([self.tokenizer.eos_token_id]))
        return tokens

    def _completed(self, tokens: Tokens, value: Any, target: Any) -> Tokens:
        eos = getattr(self.tokenizer, "eos_token", None) or ""
        was_ended = eos and is_text(value) and tokens["input_ids"][-1:].tolist() == [self.tokenizer.eos_token_id]
        if was_ended and not str(value).endswith(eos) and len(tokens["input_ids"]) > 1:
            tokens = {key: values[:-1] for key, values in tokens.items()}  # the tokenizer added it, not the user
        prompt, completion = tokens["input_ids"], self._ids(target, add_special_tokens=False)
        if not is_text(target) and len(prompt) == len(completion) > 7 and len(set(prompt.tolist())) > 2:
            is_aligned = ((completion == prompt) | (completion == IGNORED)).all()
            if is_aligned or np.array_equal(prompt[1:], completion[:-1]):
                raise ValueError(
                    "data.target repeats the input's tokens, and causal_lm would read it as their continuation. "
                    "Leave data.target out to count every token, name an aligned column `labels`, "
                    "or use task.kind=classification for one target at each position"
                )
        return extended(tokens | {LABELS: np.full(len(prompt), IGNORED)}, completion)

    def _finished(self, tokens: Tokens, row: Row) -> Tokens:
        """Checks each index, and adds the mask. Packed documents attend to each other only if the row has a mask."""
        ids = tokens["input_ids"]
        if not len(ids):
            raise ValueError("the input has no tokens")
        _check_vocabulary(ids, self.vocabulary)
        for key in tokens.keys() & {LABELS, DECODER_LABELS}:
            _check_vocabulary(tokens[key][tokens[key] != IGNORED], self.predicted)
        if (positions := tokens.get("position_ids")) is not None:
            if not self.takes_positions and not np.array_equal(positions, np.arange(len(ids))):
                raise ValueError("the row has position_ids, and the model's forward method takes none")
            if self.highest_position and not 0 <= positions.min() <= positions.max() <= self.highest_position:
                raise ValueError(f"position_ids are outside the model's positions, 0 to {self.highest_position}")
        if is_packed(tokens) and "attention_mask" not in row:
            return tokens
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)} | tokens

    def _ids(self, value: Any, keyword: str = "text", **options: Any) -> np.ndarray:
        if not is_text(value):
            return as_ids(value)
        text = self._shortened(str(value))
        return np.array(self._tokenizer()(**{keyword: text}, verbose=False, **options)["input_ids"], np.int64)

    def _window(self, tokens: Tokens) -> Tokens:
        if self.limit is None or not self._exceeds(len(tokens["input_ids"])):
            return tokens
        kept = slice(-self.limit, None) if self.config.truncate == "start" else slice(self.limit)
        return {key: values[kept] for key, values in tokens.items()}

    def _exceeds(self, length: int) -> bool:
        if self.limit is None or length <= self.limit or self.config.splits_documents:
            return False
        if self.config.truncate == "none":
            raise ValueError(f"the sample has more than {self.limit} tokens, and data.truncate is none")
        self._cut = True
        return True

    def _shortened(self, text: str) -> str:
        text.encode()  # a lone surrogate, which JSON can hold, raises a ValueError here rather than in the tokenizer
        most = _CHARACTERS_PER_TOKEN * ((self.limit or len(text)) + 50)
        if len(text) <= most or self.config.splits_documents:
            return text
        part = text[-most:] if self.config.truncate == "start" else text[:most]
        return part if len(self._tokenizer()(part, verbose=False)["input_ids"]) > 2 * (self.limit or 0) else text

    def _template(self, row: Row) -> ChatTemplate:
        return ChatTemplate(self._tokenizer(), row, self.task.chat_date, self.warn)

    def _tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("the cell holds text, and the model has no tokenizer; model.processor names one")
        return self.tokenizer


def _check_vocabulary(ids: np.ndarray, size: int | None) -> None:
    if (outside := ids[(ids < 0) | (ids >= (size or np.inf))]).size:
        raise ValueError(f"the token id {outside[0]} is outside the model's vocabulary")
