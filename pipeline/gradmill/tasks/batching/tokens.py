"""Text, chat messages and token ids, as the tokens that a model reads and those that count towards its loss."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import nn

from gradmill.data.columns.numbers import to_numbers
from gradmill.data.config import DataConfig
from gradmill.data.rows import InputRows, cells
from gradmill.errors import Refusal
from gradmill.spec import IGNORED
from gradmill.status import Status
from gradmill.tasks.batching.batch import DECODER_LABELS, LABELS, Fields
from gradmill.tasks.batching.chat import encode_chat, is_chat, messages_of
from gradmill.tasks.config import LANGUAGE_KINDS

Sample = dict[str, np.ndarray]

_CHARACTERS_PER_TOKEN = 200  # far more than any token has; a text is cut there first, so that huge ones cost little


class _NothingCounts(ValueError):
    pass


class TokenEncoder:
    def __init__(self, config: DataConfig, kind: str, model: nn.Module, tokenizer: Any) -> None:
        self.config, self.kind, self.tokenizer = config, kind, tokenizer
        self.limit = _length_limit(config.max_length, model, tokenizer)
        self.vocabulary = None
        with suppress(AttributeError, NotImplementedError):
            self.vocabulary = model.get_input_embeddings().weight.shape[0]  # type: ignore[operator]
        pad = getattr(getattr(model, "config", None), "pad_token_id", None)
        # Masks come from lengths, never from ids, so the padding token may be the end-of-text token, or any other.
        self.pad = pad if isinstance(pad, int) and 0 <= pad < (self.vocabulary or pad + 1) else 0
        self._cut = False
        if tokenizer is not None:
            tokenizer.truncation_side = "left" if config.truncate == "start" else "right"
        if config.add_eos and getattr(tokenizer, "eos_token_id", None) is None:
            raise Refusal("data.add_eos needs a tokenizer with an end-of-text token.")

    def fields(self, rows: InputRows, inputs: Any, target: Any) -> Fields:
        columns = {role: cells(rows.columns[name]) for role, name in self._roles(inputs, target).items()}
        samples: dict[int, Sample] = {}
        for row in rows.usable():
            self._cut = False
            try:
                samples[row] = self._checked(self._encode({role: column[row] for role, column in columns.items()}))
            except ValueError as error:
                rows.reject(
                    row, Status.NO_TARGET if isinstance(error, _NothingCounts) else Status.BAD_INPUT, str(error)
                )
            rows.truncated += self._cut
        keys = dict.fromkeys(["input_ids", "attention_mask", *next(iter(samples.values()), ())])
        padding = {key: self.pad if key == "input_ids" else IGNORED if key[0] == "_" else 0 for key in keys}
        return Fields({key: [samples.get(row, {}).get(key) for row in range(rows.count)] for key in keys}, padding)

    def _roles(self, inputs: Any, target: Any) -> dict[str, str]:
        if isinstance(inputs, Mapping):
            known = {"attention_mask": "mask", "token_type_ids": "types", "text_pair": "pair", "1": "pair"}
            roles = {known.get(key, "input"): name for key, name in inputs.items()}
        else:
            inputs = [inputs] if isinstance(inputs, str) else inputs
            roles = dict(zip(["input", "pair"], inputs))
        is_language = self.kind in LANGUAGE_KINDS
        if is_language and target is not None:
            roles["labels" if target == "labels" and self.kind == "causal_lm" else "target"] = target
        if (
            len(roles) - (is_language and target is not None) != len(inputs)
            or "input" not in roles
            or (is_language and "pair" in roles)
            or not all(isinstance(name, str) for name in roles.values())
        ):
            raise Refusal(
                "For a model that reads tokens, data.input is one column of text, chat messages or token ids; two "
                "columns of text for a classifier of pairs; or a mapping of input_ids, attention_mask and "
                "token_type_ids. A language model's data.target is one column. data.transform can join columns."
            )
        return roles

    def _encode(self, cell: dict[str, Any]) -> Sample:
        for role, value in cell.items():
            if value is None or (isinstance(value, float) and value != value):
                raise ValueError(f"the {role} is empty")
        if self.kind == "causal_lm":
            return self._causal(cell)
        sample = self._source(cell)
        if self.kind == "seq2seq":
            labels = self._ids(cell["target"], "text_target")
            labels = labels[: np.flatnonzero(labels != IGNORED).max(initial=-1) + 1]
            if not len(labels) or _is_blank(cell["target"]):
                raise _NothingCounts("the target is empty")
            sample[DECODER_LABELS] = self._fitted(labels, cell["target"], "text_target")
        return sample

    def _source(self, cell: dict[str, Any]) -> Sample:
        """The input of a classifier or an encoder, whose special tokens survive truncation."""
        value = cell["input"]
        if _is_blank(value):
            raise ValueError("the text is empty")
        if is_chat(value):
            return {"input_ids": self._window(encode_chat(self._tokenizer(), messages_of(value, "user"))[0])}
        if not _is_text(value):
            given = {"input_ids": value} | ({"token_type_ids": cell["types"]} if "types" in cell else {})
            return {key: self._window(_unpadded(_as_ids(ids), cell)) for key, ids in given.items()}
        texts = [self._shortened(str(cell[role])) for role in ("input", "pair") if role in cell]
        encoded = self._tokenizer()(*texts, verbose=False)
        if self._exceeds(len(encoded["input_ids"])):
            encoded = self.tokenizer(*texts, truncation=True, max_length=self.limit)
        return {key: np.array(encoded[key], np.int64) for key in ("input_ids", "token_type_ids") if key in encoded}

    def _causal(self, cell: dict[str, Any]) -> Sample:
        value, target = cell["input"], cell.get("target", cell.get("labels"))
        if _is_blank(value if target is None else target):
            raise _NothingCounts(f"the {'text' if target is None else 'completion'} is empty")
        if is_chat(value) or is_chat(target):
            prompt = messages_of(value, "user")
            completion = [] if target is None else messages_of(target, "assistant")
            ids, counted = encode_chat(self._tokenizer(), prompt + completion, len(prompt) if completion else 0)
            labels = np.where(counted, ids, IGNORED)
        elif "labels" in cell and not _is_text(target):
            if len(ids := self._ids(value)) != len(labels := _as_ids(target)):
                raise ValueError(f"`labels` has {len(labels)} entries, and needs one for each of {len(ids)} tokens")
            ids, labels = _unpadded(ids, cell), _unpadded(labels, cell)
        else:
            ids = labels = _unpadded(self._ids(value), cell)
            if target is not None:
                ids, labels = self._completed(ids, value, target)
            if self.config.add_eos and not (len(ids) and ids[-1] == self.tokenizer.eos_token_id):
                ids, labels = (np.append(each, self.tokenizer.eos_token_id) for each in (ids, labels))
        ids, labels = self._window(ids), np.append(self._window(labels)[1:], IGNORED)
        if (labels == IGNORED).all():
            cause = "truncation" if self._cut else "the first token, which nothing predicts"
            raise _NothingCounts(f"no token counts towards the loss, after {cause}")
        return {"input_ids": ids, LABELS: labels}

    def _completed(self, prompt: np.ndarray, value: Any, target: Any) -> tuple[np.ndarray, np.ndarray]:
        eos = getattr(self.tokenizer, "eos_token", None)
        if eos and _is_text(value) and prompt[-1:].tolist() == [self.tokenizer.eos_token_id]:
            prompt = prompt if str(value).endswith(eos) or len(prompt) == 1 else prompt[:-1]
        completion = self._ids(target, add_special_tokens=False)
        if not _is_text(target) and len(prompt) == len(completion) > 7 and len(set(prompt.tolist())) > 2:
            aligned = ((completion == prompt) | (completion == IGNORED)).all()
            if aligned or np.array_equal(prompt[1:], completion[:-1]):
                raise ValueError(
                    "data.target repeats the input's tokens, and causal_lm would read it as their continuation. "
                    "Leave data.target out to count every token, name an aligned column `labels`, "
                    "or use task.kind=classification for one target at each position"
                )
        return np.concatenate([prompt, completion]), np.concatenate([np.full(len(prompt), IGNORED), completion])

    def _ids(self, value: Any, keyword: str = "text", **options: Any) -> np.ndarray:
        if not _is_text(value):
            return _as_ids(value)
        text = self._shortened(str(value))
        return np.array(self._tokenizer()(**{keyword: text}, verbose=False, **options)["input_ids"], np.int64)

    def _fitted(self, ids: np.ndarray, value: Any, keyword: str) -> np.ndarray:
        if _is_text(value) and self._exceeds(len(ids)):
            return self._ids(value, keyword, truncation=True, max_length=self.limit)
        return self._window(ids)

    def _window(self, ids: np.ndarray) -> np.ndarray:
        if self.limit is None or not self._exceeds(len(ids)):
            return ids
        return ids[-self.limit :] if self.config.truncate == "start" else ids[: self.limit]

    def _exceeds(self, length: int) -> bool:
        if self.limit is None or length <= self.limit:
            return False
        if self.config.truncate == "none":
            raise ValueError(f"the sample has more than {self.limit} tokens, and data.truncate is none")
        self._cut = True
        return True

    def _shortened(self, text: str) -> str:
        text.encode()  # a lone surrogate, which JSON can hold, raises a ValueError here rather than in the tokenizer
        most = _CHARACTERS_PER_TOKEN * ((self.limit or len(text)) + 50)
        if len(text) <= most:
            return text
        part = text[-most:] if self.config.truncate == "start" else text[:most]
        return part if len(self._tokenizer()(part, verbose=False)["input_ids"]) > 2 * (self.limit or 0) else text

    def _checked(self, sample: Sample) -> Sample:
        ids = sample["input_ids"]
        if not len(ids):
            raise ValueError("the input has no tokens")
        labels = [each[each != IGNORED] for key, each in sample.items() if key == LABELS]
        every = np.concatenate([ids, *labels])
        if (outside := every[(every < 0) | (every >= (self.vocabulary or np.inf))]).size:
            raise ValueError(f"the token id {outside[0]} is outside the model's vocabulary")
        return sample | {"attention_mask": np.ones_like(ids)}

    def _tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise Refusal("The data holds text, and the model has no tokenizer. Set model.processor to one.")
        return self.tokenizer


def _is_text(value: Any) -> bool:
    return isinstance(value, str | int | float)  # a number alone is an answer, not a token id


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else hasattr(value, "__len__") and not len(value)


def _as_ids(value: Any) -> np.ndarray:
    numbers = to_numbers([value])
    ids = np.atleast_1d(np.squeeze(numbers.values[0]))
    if numbers.faults or ids.ndim != 1 or (ids != np.floor(ids)).any():
        raise ValueError(f"the cell is not text, chat messages or a list of token ids: {str(value)[:40]}")
    return ids.astype(np.int64)


def _unpadded(ids: np.ndarray, cell: dict[str, Any]) -> np.ndarray:
    """Tokens that were saved with padding, on either side, without it."""
    if "mask" not in cell:
        return ids
    if len(mask := _as_ids(cell["mask"])) != len(ids):
        raise ValueError(f"the attention mask has {len(mask)} entries for {len(ids)} tokens")
    return ids[mask != 0]


def _length_limit(wanted: int | None, model: nn.Module, tokenizer: Any) -> int | None:
    architecture = getattr(model, "config", None)
    positions = getattr(architecture, "max_position_embeddings", None)
    stated = (positions, getattr(tokenizer, "model_max_length", None))
    limits = [limit for limit in stated if isinstance(limit, int) and 0 < limit < 10**9]
    for name, module in model.named_modules() if isinstance(positions, int) else ():
        if isinstance(module, nn.Embedding) and name.endswith(("wpe", "position_embeddings", "embed_positions")):
            # RoBERTa numbers its positions from after the padding index.
            most = min(positions or 0, module.num_embeddings - (module.padding_idx or -1) - 1)
            if wanted and wanted > most:
                raise Refusal(f"data.max_length is {wanted}, and the model has positions for {most} tokens.")
            limits.append(most)
    return wanted or min(limits, default=None)
