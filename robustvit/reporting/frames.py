"""A run's rows and its outcomes as pandas DataFrames."""

from dataclasses import fields

import pandas as pd
import pyarrow as pa

from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.summary import Result, Summary
from robustvit.errors import RobustvitError, some_of
from robustvit.runs.outcomes import SCHEMA, read_shards
from robustvit.utils.patterns import matching

CLASS_COLUMNS = ("label", "clean_prediction", "prediction")
NEVER_NULL = {"index": "int64", "label": "int64", "robust": "bool"}
TYPES: dict[object, str] = {float | None: "float64", int | None: "Int64"}


def rows_frame(conclusions: Conclusions, rows: list[Result]) -> pd.DataFrame:
    frame = pd.DataFrame(map(vars, rows), columns=[field.name for field in fields(Result)])
    frame["flags"] = [", ".join(conclusions.flags_on(row.target, row.cell)) for row in rows]
    return frame.astype({f.name: TYPES[f.type] for f in fields(Result) if f.type in TYPES})


def outcomes_frame(summary: Summary, target: str, cell: str) -> pd.DataFrame:
    """For the targets and the cells that match these patterns."""
    targets = _matches(list(summary.manifest["asked"]), target, "target")
    cells = _matches(list(summary.manifest["cells"]), cell, "cell")
    parts = []
    for folder, renamed in zip(summary.folders, summary.renamed, strict=True):
        for shard in (SCHEMA.empty_table(), *read_shards(folder)):
            nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
            part = shard.to_pandas(types_mapper=nullable.get).replace({"target": renamed})
            parts.append(part[part["target"].isin(targets) & part["cell"].isin(cells)])
    frame = pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)
    frame = frame.drop_duplicates(["target", "cell", "index"]).astype(NEVER_NULL)
    if frame["clean_correct"].notna().all():  # published corruptions have no clean images
        frame = frame.astype({"clean_correct": "bool"})
    places = {"target": pd.Index(targets).get_indexer, "cell": pd.Index(cells).get_indexer}
    frame = frame.sort_values(
        ["target", "cell", "index"],
        key=lambda column: pd.Series(places.get(column.name, pd.Series.to_numpy)(column)),
        ignore_index=True,
    )
    for column in CLASS_COLUMNS:
        frame[f"{column}_name"] = pd.Series(dtype="string")
        for name, rows in frame.groupby("target")[column]:
            names = summary.manifest["targets"][name]["class_names"]
            by_index = {int(at): text for at, text in names.items()}
            frame.loc[rows.index, f"{column}_name"] = rows.map(by_index).astype("string")
    first = ["target", "cell", "image", "index", *CLASS_COLUMNS]
    first += [f"{column}_name" for column in CLASS_COLUMNS]
    return frame[first + [name for name in SCHEMA.names if name not in first]]


def _matches(names: list[str], pattern: str, kind: str) -> list[str]:
    if not (found := matching(names, [pattern])):
        raise RobustvitError(f"{kind}={pattern!r} matches none of {some_of(names, 30)}")
    return found
