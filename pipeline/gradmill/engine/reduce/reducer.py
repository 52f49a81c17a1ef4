"""What every reducer does: it takes each parameter's pieces, and keeps each sample's norm of that parameter."""

from collections.abc import Sequence
from importlib import import_module
from typing import ClassVar

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import Dense, Piece, disjoint
from gradmill.engine.layout import Layout
from gradmill.engine.reduce.squares import piece_squares
from gradmill.spec import GradientSpec


class Reduction:
    """The work of a reducer on one chunk of samples. Subclasses also fill `out`."""

    def __init__(self, reducer: "Reducer", count: int, out: Tensor | None) -> None:
        self.reducer = reducer
        self.layout = reducer.layout
        self.count = count
        self.out = out
        self._squares: dict[int, Tensor] = {}
        self._by_sample: Tensor | None = None

    def expect(self, elements: int) -> None:
        """Learns how many numbers the chunk's graph holds, by which a reduction can size its own buffers."""

    def add(self, index: int, pieces: Sequence[Piece]) -> None:
        """Takes all the pieces of one parameter."""
        if not self.layout[index].size:
            return
        parts = disjoint([piece.to(self.layout.dtype, self.layout.device) for piece in pieces])
        for piece in parts:
            self._note(index, self._take(index, piece))
        self._clear_around(index, parts)

    def flush(self) -> None:
        """Finishes with every piece that it was given, so that their tensors may change."""

    def add_sample(self, sample: int, gradients: Sequence[Tensor | None]) -> None:
        """Takes one sample's whole gradient, in place of any pieces."""
        one = self.reducer.start(1, None if self.out is None else self.out[sample : sample + 1])
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                one.add(index, [Dense(gradient.to_dense().reshape(1, -1))])
        row = one.finish()
        if self._by_sample is None:
            self._by_sample = row.new_zeros(self.count, len(self.layout))
        self._by_sample[sample] = row[0]

    def finish(self) -> Tensor:
        """Completes `out`, and returns each sample's norm of each parameter, in float64."""
        if self._by_sample is not None:
            return self._by_sample
        self.flush()
        if unused := [index for index in range(len(self.layout)) if index not in self._squares]:
            zeros = torch.zeros(self.count, dtype=torch.float64, device=self.layout.device)
            for index in unused:
                self._squares[index] = zeros
                self._clear_around(index, ())
        return torch.stack([self._squares[index] for index in range(len(self.layout))], 1).sqrt_()

    def _note(self, index: int, squares: Tensor) -> None:
        if squares.device != self.layout.device:
            squares = squares.to(self.layout.device)
        self._squares[index] = self._squares[index] + squares if index in self._squares else squares

    def _take(self, index: int, piece: Piece) -> Tensor:
        """Adds the piece to `out`, and returns each sample's squared norm of it."""
        return piece_squares(piece)

    def _clear_around(self, index: int, pieces: Sequence[Piece]) -> None:
        """Zeroes what the pieces leave unwritten of the parameter's part of `out`."""


class Reducer:
    """Makes rows of one form for one selection of parameters. It lives as long as the engine that it is given to."""

    reduction: ClassVar[type[Reduction]] = Reduction

    def __init__(self, layout: Layout, spec: GradientSpec) -> None:
        self.layout = layout
        self.spec = spec
        self.width = spec.width(layout.width)

    def start(self, count: int, out: Tensor | None = None) -> Reduction:
        """Begins a chunk. `out` is [count, width], in the layout's dtype and on its device."""
        if out is None and self.spec.form.has_gradient:
            out = torch.empty(count, self.width, dtype=self.layout.dtype, device=self.layout.device)
        return self.reduction(self, count, out)


def reducer_for(layout: Layout, spec: GradientSpec | str) -> Reducer:
    """The reducer of a spec's form. A form's name stands for its default spec."""
    spec = GradientSpec.of(spec) if isinstance(spec, str) else spec
    module, name = spec.form.reducer.split(".")
    return getattr(import_module(f"{__package__}.{module}"), name)(layout, spec)
