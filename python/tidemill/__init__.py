"""A fast, fresh, columnar copy of tables that live elsewhere, and SQL on it."""

from __future__ import annotations

import datetime
import decimal
import json
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from . import _tidemill

if TYPE_CHECKING:
    import pandas
    import polars
    import pyarrow

__all__ = ["Error", "Model", "Progress", "RefreshReport", "Result", "TableReport", "open"]

_SHOWN_ROWS = 20


class Error(Exception):
    """Any failure. `kind` says what to do next, such as "Model", "Query", "Source" or "CheckFailed"."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message, kind)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Progress:
    """How far a refresh has come."""

    running: tuple[str, ...] = ()
    rows: int = 0
    partitions_loaded: int = 0
    partitions_planned: int = 0


@dataclass(frozen=True)
class TableReport:
    """What a refresh did to one table."""

    table_name: str
    action: str
    reason: str
    rows_read: int
    partitions_changed: int
    seconds: float


@dataclass(frozen=True)
class RefreshReport:
    """What a refresh did. `version` is None if it published nothing."""

    version: int | None
    tables: list[TableReport]
    warnings: list[str]


class Result:
    """A query's rows, which any library that knows Arrow takes without copying, as often as it likes."""

    def __init__(self, rows: _tidemill.Rows) -> None:
        self._rows = rows

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        return self._rows.stream()

    def __len__(self) -> int:
        return self._rows.count()

    def __repr__(self) -> str:
        return f"{self._rows.shown(_SHOWN_ROWS)}\n{len(self)} row(s)"

    @property
    def columns(self) -> list[str]:
        return self._rows.names()

    def to_arrow(self) -> pyarrow.Table:
        import pyarrow

        return pyarrow.RecordBatchReader.from_stream(self).read_all()

    def to_pandas(self) -> pandas.DataFrame:
        """With Arrow's types, so that nothing is copied and no integer becomes a float."""
        import pandas
        import pyarrow

        # pandas cannot compute on views of text.
        table = self.to_arrow()
        plain: dict[Any, Any] = {
            pyarrow.string_view(): pyarrow.large_string(),
            pyarrow.binary_view(): pyarrow.large_binary(),
        }
        schema = pyarrow.schema([field.with_type(plain.get(field.type, field.type)) for field in table.schema])
        return table.cast(schema).to_pandas(types_mapper=pandas.ArrowDtype)

    def to_polars(self) -> polars.DataFrame:
        import polars

        return polars.DataFrame(self)

    def fetchall(self) -> list[tuple[Any, ...]]:
        """The rows as Python's own values. This needs pyarrow."""
        return list(zip(*(column.to_pylist() for column in self.to_arrow().columns), strict=True))


def _plain(value: object) -> object:
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a value cannot be of type {type(value).__name__}")


def _json(value: object) -> str:
    return json.dumps(value, default=_plain, allow_nan=False)


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _advanced(state: Progress, kind: str, name: str, count: int) -> Progress:
    others = tuple(other for other in state.running if other != name)
    if kind in ("started", "finished"):
        return replace(state, running=(*others, name) if kind == "started" else others)
    return replace(
        state,
        rows=state.rows + count * (kind == "rows"),
        partitions_loaded=state.partitions_loaded + count * (kind == "loaded"),
        partitions_planned=state.partitions_planned + count * (kind == "planned"),
    )


def _show(state: Progress) -> None:
    line = f"{state.partitions_loaded}/{state.partitions_planned} partitions, {state.rows:,} rows"
    print(f"\r{line + ' ' + ', '.join(state.running):<70.70}", end="", file=sys.stderr, flush=True)


class Model:
    """A model in a store. Any number of threads may use it at once."""

    def __init__(self, native: _tidemill.Model) -> None:
        self._native = native

    def __repr__(self) -> str:
        return f"<tidemill.Model {self.name}>"

    @property
    def name(self) -> str:
        return self._native.name()

    @property
    def version(self) -> int | None:
        """The published version's number."""
        return self._native.version()

    def at(self, version: int | Literal["draft"]) -> Model:
        """The same model, with queries that read a kept version or the draft."""
        return Model(self._native.at(None if version == "draft" else version))

    def seen_by(self, name: str, *, role: str | None = None, attributes: Mapping[str, object] | None = None) -> Model:
        """The same model, with queries that see what the roles of `name`, or else `role`, allow."""
        texts = {key: str(value) for key, value in (attributes or {}).items() if value is not None}
        return Model(self._native.seen_by(_json({"name": name, "role": role, "attributes": texts})))

    def sql(self, query: str, parameters: Sequence[object] = (), *, no_cache: bool = False) -> Result:
        """Runs one statement on the published version. `parameters` are the values of $1, $2 and so on."""
        return Result(self._native.sql(query, [_json(value) for value in parameters], no_cache))

    def ask(
        self,
        measures: str | Sequence[str],
        *,
        by: str | Sequence[str] = (),
        filters: Sequence[tuple[str, str, object]] = (),
        order_by: str | Sequence[str] = (),
        limit: int | None = None,
    ) -> Result:
        """Measures by groups, such as by="customers.region" with filters=[("sales.day", ">=", "2025-01-01")]."""
        question = {
            "measures": _listed(measures),
            "by": _listed(by),
            "filters": [{"column": column, "op": op, "value": value} for column, op, value in filters],
            "order_by": _listed(order_by),
            "limit": limit,
        }
        return self.sql(_tidemill.question_sql(_json(question)))

    def refresh(
        self,
        *,
        load: Literal["incremental", "quick", "full"] = "incremental",
        tables: str | Sequence[str] = (),
        tags: str | Sequence[str] = (),
        sources: str | Sequence[str] = (),
        progress: bool | Callable[[Progress], object] = False,
        **options: object,
    ) -> RefreshReport:
        """Reads the model file and what has changed at the sources, and publishes both as one version.

        `progress` is True for a line on standard error, or a function, which is called on this thread.
        `options` are the other flags of `tidemill refresh`, such as as_of="2025-03-01" or no_deps=True.
        """
        state, watcher = Progress(), _show if progress is True else progress

        def told(kind: str, name: str, count: int) -> None:
            nonlocal state
            if watcher and kind != "warning":
                state = _advanced(state, kind, name, count)
                watcher(state)

        chosen = {"load": load, "tables": _listed(tables), "tags": _listed(tags), "sources": _listed(sources)}
        try:
            version, reports, warned = self._native.refresh(_json(chosen | options), told)
        finally:
            if progress is True:
                print(file=sys.stderr)
        for warning in warned:
            warnings.warn(warning, stacklevel=2)
        return RefreshReport(version, [TableReport(*report) for report in reports], warned)


def open(
    model: str | os.PathLike[str],
    *,
    store: str | os.PathLike[str] | None = None,
    memory_bytes: int | None = None,
    threads: int | None = None,
) -> Model:
    """Opens a model file, or a model of `store` by its name. The store is by default `.tidemill` beside the file."""
    return Model(_tidemill.Model(model, store, memory_bytes, threads))
