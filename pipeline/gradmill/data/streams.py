"""A finite IterableDataset, made to look like a dataset with row numbers."""

from collections.abc import Iterator
from typing import Any

from gradmill.data.user_code import failure_of
from gradmill.errors import Refusal
from gradmill.seeding import seed, seeded

MOST_UNSIZED = 1_000_000  # samples of a dataset without a length, which may never end
_END = object()


class Stream:
    """Reading in order costs one pass. Going back starts the dataset again. Index it under `seeded`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._samples: Iterator[Any] | None = None
        self._position = 0  # of the sample that comes next
        self._length: int | None = None

    def __len__(self) -> int:
        if self._length is None:
            most = max(len(self._dataset), MOST_UNSIZED) if hasattr(self._dataset, "__len__") else MOST_UNSIZED
            self._samples = None
            with seeded():
                while self._next() is not _END:
                    if self._position > most:
                        raise Refusal(
                            f"The IterableDataset from data.build gives more than {most:,} samples, and may never "
                            "end. If it does, give it a __len__ with its number of samples."
                        )
            self._length = self._position
        return self._length

    def __getitem__(self, index: int) -> Any:
        if index < self._position:
            self._samples = None
        while (sample := self._next()) is not _END:
            if self._position > index:
                return sample
        raise Refusal(
            f"The IterableDataset from data.build ends after {self._position:,} samples, and had more before. "
            "Its __iter__ must give the same samples each time."
        )

    def _next(self) -> Any:
        if self._samples is None:
            self._position = 0
        seed(self._position)
        try:
            if self._samples is None:
                self._samples = iter(self._dataset)
            sample = next(self._samples, _END)
        except Exception as error:
            self._samples = None  # a generator cannot go on after an error
            failure = failure_of(error, "The IterableDataset from data.build")
            raise Refusal(f"{failure} at sample {self._position:,}, and cannot go on from there.") from None
        self._position += sample is not _END
        return sample
