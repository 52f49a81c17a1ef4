"""Pieces become output: a norm, a flattened gradient, or a sketch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gradmill.engine import norms
from gradmill.engine.layout import Layout
from gradmill.engine.pieces import Dense, Outer, Piece, Rows, disjoint, formed
from gradmill.engine.sketch import Projection, Sketch
from gradmill.errors import Refusal, suggest

FORMS = ("full", "sketch", "norm")


class Reducer:
    """Takes each parameter's norm, which every form has. Subclasses also fill `out`."""

    def __init__(self, form: "Form", count: int, out: Tensor | None) -> None:
        self.form = form
        self.layout = form.layout
        self.count = count
        self.out = out
        self._squares: dict[int, Tensor] = {}
        self._by_sample: Tensor | None = None

    def add(self, index: int, pieces: Sequence[Piece]) -> None:
        """Takes all the pieces of one parameter."""
        if not self.layout[index].size:
            return
        dtype, device = self.layout.dtype, self.layout.device
        parts = disjoint([piece.to(dtype, device) for piece in pieces])
        first, *others = [self._take(index, piece) for piece in parts]
        self._squares[index] = sum(others, first)
        self._clear_around(index, parts)

    def add_sample(self, sample: int, gradients: Sequence[Tensor | None]) -> None:
        """Takes one sample's whole gradient, in place of any pieces."""
        one = self.form.reducer(1, None if self.out is None else self.out[sample : sample + 1])
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                one.add(index, [Dense(gradient.to_dense().reshape(1, -1))])
        row = one.finish()
        if self._by_sample is None:
            self._by_sample = row.new_zeros(self.count, len(self.layout))
        self._by_sample[sample] = row[0]

    def finish(self) -> Tensor:
        """Each sample's norm of each parameter, in float64."""
        if self._by_sample is not None:
            return self._by_sample
        for index in range(len(self.layout)):
            if index not in self._squares:
                self._squares[index] = torch.zeros(self.count, dtype=torch.float64, device=self.layout.device)
                self._clear_around(index, ())
        return torch.stack([self._squares[index] for index in range(len(self.layout))], 1).sqrt_()

    def _take(self, index: int, piece: Piece) -> Tensor:
        return norms.squares(piece)

    def _clear_around(self, index: int, pieces: Sequence[Piece]) -> None:
        pass


class Flattener(Reducer):
    out: Tensor

    def _take(self, index: int, piece: Piece) -> Tensor:
        target = self.out.narrow(1, self.layout[index].offset + piece.offset, piece.size)
        piece.write(target)
        if isinstance(piece, Outer) and (
            not isinstance(piece.left, Tensor) or norms.gram_cost(piece) > norms.TRIP * piece.size
        ):
            return norms.row_squares(target)
        return norms.squares(piece)

    def _clear_around(self, index: int, pieces: Sequence[Piece]) -> None:
        entry, done = self.layout[index], 0
        for start, end in [*[(piece.offset, piece.offset + piece.size) for piece in pieces], (entry.size, 0)]:
            if start > done:
                self.out[:, entry.offset + done : entry.offset + start] = 0
            done = end


class Sketcher(Reducer):
    out: Tensor

    def __init__(self, form: "Form", count: int, out: Tensor) -> None:
        super().__init__(form, count, out.zero_())

    def _take(self, index: int, piece: Piece) -> Tensor:
        projection, out = self.form.projection(index), self.out
        if isinstance(piece, Rows) and not projection.fits(piece):
            piece = Dense(formed([piece], piece.offset, piece.size), piece.offset)
        if isinstance(piece, Dense):
            projection.add_dense(out, piece)
            return norms.squares(piece)
        if isinstance(piece, Rows):
            projection.add_rows(out, piece)
            return norms.squares(piece)

        steps = piece.right.shape[1]
        convolving = norms.gram_cost(piece) + steps * (25 * projection.dim + piece.height) * norms.TRIP
        if not projection.fits(piece) or convolving > norms.forming_cost(piece) + 3 * norms.TRIP * piece.size:
            return norms.formed_squares(piece, lambda samples, tile: projection.add_dense(out[samples], tile))
        folded, first_row = None, piece.offset // piece.width
        if piece.height > projection.dim or not isinstance(piece.left, Tensor):
            folded = out.new_zeros(self.count, steps, projection.dim)
            fold = partial(projection.fold_block, folded)
            squares = norms.gram_squares(piece, lambda start, left: fold(first_row + start, left))
        else:
            squares = norms.gram_squares(piece)
        projection.add_outer(out, piece, folded)
        if piece.plus:
            projection.add_rows(out, piece.plus)
        return squares


class Form:
    """What a row of output is, for one selection of parameters."""

    def __init__(self, layout: Layout, name: str | None = None, sketch: Sketch | None = None) -> None:
        if not isinstance(sketch, Sketch | None):
            raise Refusal(f"`sketch` is {sketch!r}. Give one such as gradmill.Sketch(dim=4096, seed=0).")
        name = name or ("sketch" if sketch else "full")
        if name not in FORMS:
            raise Refusal(f"There is no form {name!r}. {suggest(name, FORMS)}")
        if sketch and name != "sketch":
            raise Refusal(f'A sketch was given, but the form is {name!r}. Drop one of them, or say form="sketch".')
        self.layout = layout
        self.name = name
        self.sketch = (sketch or Sketch()) if name == "sketch" else None
        self.width = self.sketch.dim if self.sketch else layout.width if name == "full" else 0
        self._projections: dict[tuple[int, torch.dtype, torch.device], Projection] = {}

    def reducer(self, count: int, out: Tensor | None = None) -> Reducer:
        """`out` is [count, width], in the layout's dtype and on its device."""
        if self.name == "norm":
            return Reducer(self, count, None)
        if out is None:
            out = torch.empty(count, self.width, dtype=self.layout.dtype, device=self.layout.device)
        return Sketcher(self, count, out) if self.sketch else Flattener(self, count, out)

    def projection(self, index: int) -> Projection:
        assert self.sketch
        key = index, self.layout.dtype, self.layout.device
        if key not in self._projections:
            entry = self.layout[index]
            self._projections[key] = Projection(self.sketch, entry.name, entry.shape, *key[1:])
        return self._projections[key]
