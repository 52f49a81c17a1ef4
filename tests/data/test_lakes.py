"""Tables as Spark writes them: partitions, structs and vectors, and rolling windows of them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gradmill.data import rows
from gradmill.errors import Refusal
from tests.data.reading import LABELLED, driver, samples, saved

COUNTRIES = ["D/K", "NO", None]
SPARSE = {"type": 0, "size": 3, "indices": [2], "values": [5.0]}
DENSE = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]}


def check_lake(folder):
    inputs = ["features", "geo.lat", "day"]
    found = samples(folder, inputs, id="key", input=inputs, keep=["country", "geo.near.town"], needs=LABELLED)
    assert sorted([row[name] for name in ["id", *inputs, "country", "geo.near.town", "label"]] for row in found) == [
        [0, [0, 0, 5], 0.5, 7, "D/K", "Ayr", 0],
        [1, [1, 2, 3], 1.5, 7, "NO", "Ayr", 1],
        [2, "is empty", "is empty", 8, None, None, 0],
    ]


def test_partitions_fields_and_vectors(tmp_path):
    geo = [{"lat": 0.5, "near": {"town": "Ayr"}}, {"lat": 1.5, "near": {"town": "Ayr"}}, None]
    columns = {"key": [0, 1, 2], "features": [SPARSE, DENSE, None], "geo": geo, "label": [0, 1, 0]}
    table = pa.table(columns | {"country": COUNTRIES, "day": [7, 7, 8]})
    pq.write_to_dataset(table, tmp_path, ["country", "day"])
    check_lake(tmp_path)


def test_a_key_or_a_field_is_a_column_only_where_it_is_named(tmp_path):
    saved(tmp_path, '{"geo": {"lat": 1, "lon": 2}}', "_day=3/label=cat/a.jsonl")
    assert driver(tmp_path).describe().columns == driver(tmp_path, input="*").describe().columns == ["geo"]
    facts = driver(tmp_path, LABELLED, input="geo.*", target="label").describe()
    assert (facts.input, facts.classes) == (["geo.lat", "geo.lon"], ["cat"])
    assert samples(tmp_path, input="x", transform=lambda sample: {"x": sample["_day"] + 1})[0]["x"] == 4
    with pytest.raises(Refusal, match=r"no column 'geo.height'"):
        driver(tmp_path, input="geo.height").describe()


def test_sparse_vectors_count_at_their_full_size_and_a_broken_one_costs_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "WINDOW_BYTES", 2**20)
    vectors = [SPARSE | {"size": 2**16}] * 5 + [SPARSE | {"indices": [3]}]
    pq.write_table(pa.table({"x": vectors}), tmp_path / "a.parquet")
    source = driver(tmp_path / "a.parquet")
    assert max(map(len, source.read(source.plan(9)[0]))) <= 2
    *good, broken = samples(tmp_path / "a.parquet", ["x"])
    assert np.flatnonzero(good[0]["x"]).tolist() == [2] and "do not fit its size" in broken["x"]


def test_a_rolling_window_keeps_its_names_and_fingerprints(tmp_path):
    days = [tmp_path / day for day in ("2024/12/day=30", "2024/12/day=31", "2025/01/day=1")]
    for number, day in enumerate(days):
        saved(day, f"x\n{number}\n", "part.csv")
    before, after = driver(days[:2]).files(), driver(days[1:]).files()
    assert list(after) == ["day=31/part.csv", "day=1/part.csv"]
    assert before["day=31/part.csv"] == after["day=31/part.csv"]
    assert [(row["x"], row["day"]) for row in samples(days[1:], keep=["day"])] == [("1", 31), ("2", 1)]
    mixed = [days[1] / "part.csv", days[0] / "part.csv", days[2] / "*.csv"]
    assert {row["id"]: row["x"] for row in samples(mixed)} == {
        "day=31/part.csv:0": "1",
        "day=30/part.csv:0": "0",
        "01/day=1/part.csv:0": "2",
    }
    for paths, words in [([days[0], days[0] / "part.csv"], "overlap"), ([days[0], tmp_path / "no"], "does not exist")]:
        with pytest.raises(Refusal, match=words):
            driver(paths).files()


@pytest.mark.parametrize(
    "log, data, words",
    [
        ("_delta_log/0.json", "day=1/a.csv", "Delta Lake"),
        ("metadata/v1.metadata.json", "data/day=1/a.csv", "Iceberg"),
        (".hoodie/hoodie.properties", "a.csv", "Hudi"),
    ],
)
def test_a_table_with_a_log_is_never_read_as_loose_files(tmp_path, log, data, words):
    saved(tmp_path / "table", "{}", log)
    file = saved(tmp_path / "table", "x\n1\n", data)
    for path in (tmp_path, tmp_path / "table", file.parent, file.parent / "*.csv", [file.parent]):
        with pytest.raises(Refusal, match=words):
            driver(path).files()


def test_a_folder_called_metadata_is_no_log(tmp_path):
    saved(tmp_path, "x\n1\n", "metadata/a.csv")
    assert len(samples(tmp_path)) == 1
