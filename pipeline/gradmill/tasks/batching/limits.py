"""What a model says of the tokens that it takes: how many, and which ids."""

from contextlib import suppress
from typing import Any

from torch import nn

from gradmill.errors import Refusal


def table_size(model: nn.Module, getter: str) -> int | None:
    """The tokens of a transformer's `get_input_embeddings` or `get_output_embeddings`."""
    with suppress(AttributeError, NotImplementedError):
        return int(getattr(model, getter)().weight.shape[0])
    return None


def length_limit(wanted: int | None, model: nn.Module, tokenizer: Any) -> int | None:
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    stated = (positions, getattr(tokenizer, "model_max_length", None))
    limits = [limit for limit in stated if isinstance(limit, int) and 0 < limit < 10**9]
    if isinstance(positions, int):
        for table in _position_tables(model):
            # RoBERTa numbers its positions from after the padding index.
            most = min(positions, table.num_embeddings - (table.padding_idx or -1) - 1)
            if wanted and wanted > most:
                raise Refusal(f"data.max_length is {wanted}, and the model has positions for {most} tokens.")
            limits.append(most)
    return wanted or min(limits, default=None)


def _position_tables(model: nn.Module) -> list[nn.Embedding]:
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and name.endswith(("wpe", "position_embeddings", "embed_positions"))
    ]


def highest_position(model: nn.Module) -> int | None:
    """None for a model that computes its positions, and so takes any."""
    sizes = [table.num_embeddings - getattr(table, "offset", 0) for table in _position_tables(model)]
    return min(sizes) - 1 if sizes else None
