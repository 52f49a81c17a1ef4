"""The ways to add a piece to a sketch: element by element, row by row, or from its factors by the FFT."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gradmill.engine.backward.pieces import Dense, IndexedRows, Outer, Piece, leading
from gradmill.engine.reduce import squares
from gradmill.engine.reduce.projection import Projection
from gradmill.engine.reduce.scaling import rescaled


class Folding:
    """Adds one piece to `out`, [samples, dim]. It may be a stack of pieces, one for each of several projections."""

    def __init__(self, projections: Sequence[Projection], piece: Piece, out: Tensor, tile: int) -> None:
        first, count = projections[0], len(out)
        self.dim, self.width, self.pitch, self.tile = first.dim, first.width, first.pitch, tile
        self.first_row = piece.offset // self.width
        rows = slice(self.first_row, -(-(piece.offset + piece.size) // self.width))
        self._shifts = [(projection.shift + self.first_row * self.pitch) % self.dim for projection in projections]
        self._out = out
        # The signs have one row, or one for each sample of the stack. A stack is folded first and shifted after.
        if len(projections) == 1:
            self.row_signs, self.column_signs = first.row_signs[None, rows], first.column_signs[None]
            self.sums, self.start = out, self._shifts[0]
        else:
            self.row_signs = torch.cat([each.row_signs[rows].expand(count, -1) for each in projections])
            self.column_signs = torch.cat([each.column_signs.expand(count, -1) for each in projections])
            self.sums, self.start = out.new_zeros(len(leading(piece)), self.dim), 0

    def finish(self) -> None:
        if self.sums is not self._out:
            sums = self.sums.unflatten(0, (len(self._shifts), -1))
            shifts = torch.tensor(self._shifts, device="cpu").to(sums.device, non_blocking=True)
            places = (torch.arange(self.dim, device=sums.device) - shifts[:, None, None]) % self.dim
            self._out += sums.gather(2, places.expand_as(sums)).sum(0)

    def fits(self, piece: Outer | IndexedRows) -> bool:
        """Whether the piece's rows are those of the matrix as which the sketch sees its parameter."""
        return piece.width == self.width and piece.offset % self.width == 0

    def add_dense(self, piece: Dense, samples: slice = slice(None)) -> None:
        first, before = divmod(piece.offset, self.width)
        values, after = piece.values, -(piece.offset + piece.size) % self.width
        if before or after:
            values = F.pad(values, (before, after))
        row, sums = first - self.first_row, self.sums[samples]
        row_signs, column_signs = _of(self.row_signs, samples), _of(self.column_signs, samples)
        for matrices in values.unflatten(1, (-1, self.width)).split(max(self.tile // (len(sums) * self.pitch), 1), 1):
            spaced = sums.new_empty(*matrices.shape[:2], self.pitch)
            if self.pitch > self.width:
                spaced[:, :, self.width :].zero_()
            signs = row_signs[:, row : row + matrices.shape[1], None] * column_signs[:, None]
            torch.mul(matrices, signs, out=spaced[:, :, : self.width])
            _wrap(sums, spaced.flatten(1), self.start + row * self.pitch)
            row += matrices.shape[1]

    def add_rows(self, piece: IndexedRows) -> None:
        columns = torch.arange(self.width, device=self.sums.device)
        places = (self.start + piece.index * self.pitch)[..., None] % self.dim + columns
        signs = self.row_signs.expand(len(places), -1).gather(1, piece.index)
        values = piece.values * signs[..., None] * self.column_signs[:, None]
        unwrapped = self.sums.new_zeros(len(self.sums), self.dim + self.width)
        _wrap(self.sums, unwrapped.scatter_add_(1, places.flatten(1), values.flatten(1)), 0)

    def add_by_forming(self, piece: Outer) -> Tensor:
        """Returns the squared norms. The signs go on the factors, along with their scales."""
        piece, units = rescaled(piece, self.row_signs, self.column_signs)
        sums = self.sums if units is None else torch.zeros_like(self.sums)

        def fold(samples: slice, row: int, values: Tensor) -> None:
            _wrap(sums[samples], values, self.start + row * self.pitch)

        found = squares.formed_squares(piece, self.tile, self.pitch, fold)
        if units is not None:
            self.sums.addcmul_(sums, units.to(sums.dtype)[:, None])
        return squares.in_units(found, units)

    def add_by_convolving(self, piece: Outer) -> Tensor:
        """Returns the squared norms."""
        if isinstance(piece.left, Tensor) and piece.height <= self.dim:
            found = squares.gram_squares(piece)
            self._convolve(piece.left, self.row_signs, piece.right)
        else:
            folded = self.sums.new_zeros(*piece.right.shape[:2], self.dim)
            found = squares.gram_squares(piece, lambda row, block: self._fold_block(folded, row, block))
            self._convolve(folded, None, piece.right)
        if piece.plus:
            self.add_rows(piece.plus)
        return found

    def _fold_block(self, folded: Tensor, first_row: int, left: Tensor) -> None:
        """Adds a block of a left factor to `folded`, [samples, steps, dim]: rows `dim` apart land alike."""
        done = 0
        while done < left.shape[2]:
            row = first_row + done
            length = min(self.dim - row % self.dim, left.shape[2] - done)
            signs = self.row_signs[:, None, row : row + length]
            folded.narrow(2, row % self.dim, length).addcmul_(left.narrow(2, done, length), signs)
            done += length

    def _convolve(self, left: Tensor, row_signs: Tensor | None, right: Tensor) -> None:
        count, steps, height = left.shape
        places = torch.arange(self.start, self.start + height * self.pitch, self.pitch, device=left.device) % self.dim
        most = max(self.tile // (4 * self.dim), 1)
        some_steps, some_samples = min(steps, most), max(most // steps, 1)
        spread = self.sums.new_zeros(2, min(some_samples, count), some_steps, self.dim)
        spectrum = self.sums.new_zeros(count, self.dim // 2 + 1, dtype=self.sums.dtype.to_complex())
        for sample in range(0, count, some_samples):
            samples = slice(sample, sample + some_samples)
            column_signs = _of(self.column_signs, samples)[:, None]
            for rows, columns in zip(left[samples].split(some_steps, 1), right[samples].split(some_steps, 1)):
                both = spread[:, : rows.shape[0], : rows.shape[1]]
                if row_signs is not None:
                    rows = rows * _of(row_signs, samples)[:, None]
                both[0].scatter_(2, places.expand_as(rows), rows)
                if self.width <= self.dim:
                    torch.mul(columns, column_signs, out=both[1, :, :, : self.width])
                else:
                    _wrap(both[1].zero_(), columns * column_signs, 0)
                spectra = torch.fft.rfft(both)
                spectrum[samples].add_(spectra[0].mul_(spectra[1]).sum(1))
        self.sums += torch.fft.irfft(spectrum, self.dim)


def _of(signs: Tensor, samples: slice) -> Tensor:
    return signs if len(signs) == 1 else signs[samples]


def _wrap(out: Tensor, values: Tensor, start: int) -> None:
    """Adds `values[..., k]` to `out[..., (start + k) % dim]`."""
    dim, length = out.shape[-1], values.shape[-1]
    head = min(-start % dim, length)
    turns, tail = divmod(length - head, dim)
    if head:
        out.narrow(-1, start % dim, head).add_(values[..., :head])
    if turns:
        out += values[..., head : length - tail].unflatten(-1, (turns, dim)).sum(-2)
    if tail:
        out[..., :tail].add_(values[..., length - tail :])
