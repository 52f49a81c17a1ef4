"""Pickles work for the workers. A live object, which may be a whole model, travels once and is then referred to."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle

from gradmill.errors import Refusal


def pack(value: object, live: Sequence[object] = ()) -> bytes:
    """Classes and functions of `__main__` travel by value."""
    places = {id(each): place for place, each in enumerate(live)}

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return places.get(id(value))

    packed = io.BytesIO()
    try:
        Packer(packed).dump(value)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise Refusal(
            f"The model, the data or a function cannot be sent to the workers: {error}\n"
            "Give a function that builds it instead, or leave out `cluster` to run in this process."
        ) from None
    return packed.getvalue()


def unpack(packed: bytes, live: Sequence[object] = ()) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return live[place]

    return Unpacker(io.BytesIO(packed)).load()
