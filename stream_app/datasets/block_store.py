"""Blocks of rows that spill to a temporary file, and their partitioning by search."""

import pickle
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from stream_app.batch import CategoryLists, Ints
from stream_app.datasets.cell_parsing import Codes
from stream_app.datasets.files import LogError

type Block = dict[str, Any]
"""Columns of equal length, by name: arrays or `CategoryLists`. `SEARCH` has each row's search code."""

SEARCH = "$search"

_MAX_SHARED_PARTITIONS = 3


def find_run_starts(codes: Codes) -> Ints:
    """Return the indices at which a run of equal `codes` starts."""
    return np.flatnonzero(np.append(True, codes[1:] != codes[:-1]))[: len(codes)]


def select_rows(block: Block, rows: Ints) -> Block:
    """Return the `rows` of `block`."""
    return {name: column[rows] for name, column in block.items()}


def concat_blocks(blocks: Sequence[Block]) -> Block:
    """Concatenate `blocks`, and empty them. A column that some lack is NaN, false or an empty list in their rows."""
    merged: Block = {}
    row_counts = [len(block[SEARCH]) for block in blocks]
    for name in dict.fromkeys(name for block in blocks for name in block):
        template = next(block[name] for block in blocks if name in block)
        pairs = zip(blocks, row_counts, strict=True)
        parts = [block.pop(name) if name in block else _create_filler(template, count) for block, count in pairs]
        concat: Any = CategoryLists.concat if isinstance(template, CategoryLists) else np.concatenate
        merged[name] = parts[0] if len(parts) == 1 else concat(parts)
    return merged


def _create_filler(template: Any, row_count: int) -> Any:
    if isinstance(template, CategoryLists):
        return CategoryLists(np.zeros(row_count + 1, np.int64), np.zeros(0))
    return np.full(row_count, np.nan if template.dtype.kind == "f" else 0, template.dtype)


class _StoredBlock(NamedTuple):
    searches: Codes  # those that have rows in the block
    content: Block | int  # the block, or its offset in the spill file


class BlockStore:
    """Holds blocks in memory up to `max_memory_bytes`, and the others in an anonymous temporary file."""

    def __init__(self, max_memory_bytes: float) -> None:
        self._free_bytes = max_memory_bytes
        self._blocks: list[_StoredBlock] = []
        self._file: IO[bytes] | None = None

    def append(self, block: Block) -> None:
        """Store `block`. Raises LogError if the temporary file cannot be written."""
        if len(block[SEARCH]):
            self._blocks.append(self._store_block(block))

    def __iter__(self) -> Iterator[Block]:
        return map(self._load_block, self._blocks)

    def iter_partitions(self, partition_of_search: Ints, partition_count: int) -> Iterator[Block]:
        """Yield the rows of each partition in turn, or {} for none, and empty the store.

        `partition_of_search` is [search code]; the rows of a search with a negative value are dropped.
        """
        partitions: dict[int, list[_StoredBlock]] = defaultdict(list)
        self._blocks.reverse()
        while self._blocks:
            stored = self._blocks.pop()
            indices = np.flatnonzero(np.bincount(partition_of_search[stored.searches] + 1)[1:]).tolist()
            if len(indices) <= _MAX_SHARED_PARTITIONS:
                for index in indices:
                    partitions[index].append(stored)
                continue
            block = self._load_block(stored)
            self._free_bytes += _count_bytes(block) if block is stored.content else 0
            row_partitions = partition_of_search[block[SEARCH]]
            order = np.argsort(row_partitions, kind="stable")
            bounds = np.searchsorted(row_partitions[order], np.arange(partition_count + 1))
            for index in indices:
                piece = self._store_block(select_rows(block, order[bounds[index] : bounds[index + 1]]))
                partitions[index].append(piece._replace(searches=np.zeros(0, np.int32)))
        for index in range(partition_count):
            blocks = []
            for stored in partitions.pop(index, ()):
                block = self._load_block(stored)
                if (partition_of_search[stored.searches] != index).any():
                    block = select_rows(block, np.flatnonzero(partition_of_search[block[SEARCH]] == index))
                blocks.append(block)
            yield concat_blocks(blocks)

    def _store_block(self, block: Block) -> _StoredBlock:
        searches = block[SEARCH][find_run_starts(block[SEARCH])]
        if (byte_count := _count_bytes(block)) <= self._free_bytes:
            self._free_bytes -= byte_count
            return _StoredBlock(searches, block)
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="juggler-")  # noqa: SIM115 - lives as long as the store
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(0, 2)
            pickle.dump(block, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise LogError(f"cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR") from error
        return _StoredBlock(searches, offset)

    def _load_block(self, stored: _StoredBlock) -> Block:
        if not isinstance(stored.content, int):
            return stored.content
        assert self._file
        self._file.seek(stored.content)
        block: Block = pickle.load(self._file)
        return block


def _count_bytes(block: Block) -> int:
    return sum(
        column.codes.nbytes + column.offsets.nbytes if isinstance(column, CategoryLists) else column.nbytes
        for column in block.values()
    )
