"""The rows of a Parquet file."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from branchwise.engine.data.readers.row import Layout, Row, make_row, require_distinct
from branchwise.engine.data.readers.unpacking import require_size
from branchwise.engine.errors import InputError, first_line


def parquet_rows(path: Path, file: IO[bytes], layout: Layout) -> Iterator[Row]:
    import pyarrow.parquet

    packed, size, number = os.fstat(file.fileno()).st_size, 0, 0
    try:
        table = pyarrow.parquet.ParquetFile(file)
        require_distinct(str(path), table.schema_arrow.names)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        require_size(path, sum(group.total_byte_size for group in groups), packed)
        for batch in table.iter_batches(32):
            size += batch.nbytes  # the stated size counts a repeated value once
            require_size(path, size, packed)
            for values in zip(*map(_values, batch.columns), strict=True):
                number += 1
                yield make_row(f"{path}, row {number}", dict(zip(batch.schema.names, values, strict=True)), layout)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is a damaged Parquet file: {first_line(error)}") from None


def _values(column: Any) -> list[Any]:
    if column.type == "float32":  # by way of its shortest spelling, or 0.1 would be 0.10000000149
        column = column.cast("string").cast("float64")
    return [None if isinstance(value, float) and not math.isfinite(value) else value for value in column.to_pylist()]
