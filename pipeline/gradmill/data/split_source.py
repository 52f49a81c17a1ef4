"""`data.truncate=split`: a sample of the data is a document, and each piece of its tokens is a row."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import pyarrow as pa

from gradmill.data.config import DOCUMENT
from gradmill.data.rows import InputRows, cells, size_of, windows
from gradmill.data.shards import Pieces, Shard, Span, ranges
from gradmill.data.source import Source
from gradmill.data.survey import ID
from gradmill.errors import RunFailed

PIECE = "data.truncate"  # the name of the column that holds each row's tokens
_DOCUMENTS_AT_ONCE = 32
_PIECES_AT_ONCE = 256


class SplitSource(Source):
    """A row's id is its document's, `#`, and its number from 0. A document that cannot be used is one row."""

    @property
    def schema(self) -> pa.Schema:
        document, *kept = self._stored_schema
        return pa.schema([pa.field(ID, pa.string()), document.with_name(DOCUMENT), *kept])

    def fetch(self, ids: Iterable[Any]) -> dict[Any, Any]:
        """The text of each piece. Without a splitter, its whole document."""
        documents = {sample_id: self._document_of(sample_id) for sample_id in ids}
        if self.splitter is None:
            shown = super().fetch(documents.values())
            return {sample_id: shown[document] for sample_id, document in documents.items() if document in shown}
        found = {}
        for document, shard in self._find(documents.values()):
            for rows in self._split(self._prepared(document, shard)):
                for sample_id, piece in zip(rows.ids.to_pylist(), rows.columns[PIECE]):
                    if sample_id in documents and piece is not None:
                        found[sample_id] = self.splitter.text_of(piece)
        return found

    def _document_of(self, sample_id: str) -> int | str:
        document = sample_id.rpartition("#")[0]
        return int(document) if pa.types.is_integer(self.schema.field(DOCUMENT).type) else document

    def _shards(self, stored: Iterable[Shard], most: int) -> Iterator[Shard]:
        """Tokenizes every document, to count its pieces. Only one that is too long for a shard is shared by several."""
        for _, blocks in groupby(stored, lambda shard: shard.spans[0].file):
            held: Span | None = None
            for document, count in self._counted(blocks):
                if held and held.output_rows + count <= most:
                    total = held.output_rows + count
                    held = held._replace(rows=held.rows + 1, pieces=Pieces(0, total, total))
                    continue
                if held:
                    yield Shard((held,))
                spans = [document._replace(pieces=Pieces(*each, count)) for each in ranges(count, most)]
                held = spans.pop() if count <= most else None
                yield from (Shard((span,)) for span in spans)
            if held:
                yield Shard((held,))

    def _counted(self, blocks: Iterable[Shard]) -> Iterator[tuple[Span, int]]:
        """Each document as a span of its own, with the number of its pieces."""
        for block in blocks:
            document = block.spans[0]._replace(rows=1)
            for rows in windows(super()._rows(block), _DOCUMENTS_AT_ONCE):
                for pieces in self._pieces(rows):
                    yield document, len(pieces)
                    document = document._replace(start=document.start + 1)

    def _rows(self, shard: Shard, threads: int = 1) -> Iterator[InputRows]:
        span, seen = shard.spans[0], 0
        for rows in self._split(super()._rows(shard, threads)):
            if span.pieces is None:
                yield rows
            else:
                first = span.pieces.first - seen
                yield rows[max(first, 0) : max(first + span.pieces.rows, 0)]
            seen += rows.count
        if span.pieces and seen != span.pieces.total:
            raise RunFailed(
                f"The {span.rows} documents from row {span.start} of {span.file} were planned as {span.pieces.total} "
                f"pieces, and are now {seen}. Their text or the tokenizer has changed. Undo that, or start over with "
                "output.overwrite=true."
            )

    def _split(self, blocks: Iterable[InputRows]) -> Iterator[InputRows]:
        for documents in windows(blocks, _DOCUMENTS_AT_ONCE):
            pieces = [
                (row, number, piece)
                for row, each in enumerate(self._pieces(documents))
                for number, piece in enumerate(each)
            ]
            columns = {name: cells(column) for name, column in documents.columns.items()}
            ids = documents.ids.to_pylist()
            for start in range(0, len(pieces), _PIECES_AT_ONCE):
                owners, numbers, tokens = map(list, zip(*pieces[start : start + _PIECES_AT_ONCE]))
                yield InputRows(
                    len(owners),
                    {name: [column[row] for row in owners] for name, column in columns.items()} | {PIECE: tokens},
                    {at: documents.problems[row] for at, row in enumerate(owners) if row in documents.problems},
                    pa.array([f"{ids[row]}#{number}" for row, number in zip(owners, numbers)]),
                    {name: kept.take(owners) for name, kept in ({DOCUMENT: documents.ids} | documents.kept).items()},
                    nbytes=sum(map(size_of, tokens)) + documents.nbytes * len(owners) // len(pieces),
                )

    def _pieces(self, documents: InputRows) -> list[list[Any]]:
        assert self.splitter is not None, "whoever has loaded the tokenizer sets it"
        found = self.splitter.split(documents)
        return [found.get(row, [None]) for row in range(documents.count)]
