"""Chat messages as tokens, and which of those the assistant wrote."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list | tuple) and bool(cell) and isinstance(cell[0], Mapping)


def messages_of(cell: Any, role: str) -> list[dict[str, Any]]:
    """Messages with `role` and `content`, also from ShareGPT's `from` and `value`. A text is one from `role`."""
    if isinstance(cell, str):
        return [{"role": role, "content": cell}]
    messages = []
    for turn in cell:
        # Arrow gives every message the fields of all, as nulls, and templates test only that a field is there.
        message = {key: value for key, value in turn.items() if value is not None}
        speaker = message.pop("role", None) or message.pop("from", None)
        if not isinstance(speaker, str):
            raise ValueError("a chat message has no role")
        content = message.pop("content") if "content" in message else message.pop("value", "")
        messages.append({"role": _ROLES.get(speaker.lower(), speaker.lower()), "content": content, **message})
    return messages


def encode_chat(tokenizer: Any, messages: list[dict[str, Any]], first: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and a mask of those in the assistant's turns from message `first` on, with each turn's ending."""
    if not tokenizer.chat_template:
        raise ValueError("the tokenizer has no chat template; model.processor names another tokenizer")
    if re.search(r"\{%-?\s*generation", tokenizer.get_chat_template()):
        marked = tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
        counted = np.array(marked["assistant_masks"], bool)
        if any(message["role"] == "assistant" for message in messages[:first]):
            earlier = tokenizer.apply_chat_template(messages[:first], return_dict=True)
            counted[: len(earlier["input_ids"])] = False
        return np.array(marked["input_ids"], np.int64), counted
    text = _rendered(tokenizer, messages)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
    counted = np.zeros(len(starts), bool)
    for index in range(first, len(messages)):
        if messages[index]["role"] == "assistant":
            start, end = _span(tokenizer, messages, index, text)
            counted |= (np.maximum(ends, starts + 1) > start) & (starts < end)
    return np.array(encoded["input_ids"], np.int64), counted


def _rendered(tokenizer: Any, messages: list[dict[str, Any]], prompt: bool = False) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt))
    except Exception as error:  # templates raise for roles or orders that they do not take
        raise ValueError(f"the chat template refuses these messages: {error}") from None


def _span(tokenizer: Any, messages: list[dict[str, Any]], index: int, text: str) -> tuple[int, int]:
    """Where a turn lies in the text: what it adds to the prompt that asks for it."""
    if index:
        prompt, through = _rendered(tokenizer, messages[:index], True), _rendered(tokenizer, messages[: index + 1])
        if through.startswith(prompt) and text.startswith(through):
            return len(prompt), len(through)
    # Some templates write a turn in another way once it is not the last. Then find it by putting a mark in its place.
    mark = "\ue000"
    marked = _rendered(tokenizer, [*messages[:index], messages[index] | {"content": mark}, *messages[index + 1 :]])
    before, found, after = marked.partition(mark)
    if not (found and text.startswith(before) and text.endswith(after)):
        raise ValueError("the chat template does not show which tokens are the assistant's")
    endings = "|".join(map(re.escape, tokenizer.get_added_vocab())) or "$^"
    ending = re.match(rf"\s*({endings})", after)
    return len(before), len(text) - len(after) + (ending.end() if ending else 0)
