import pytest

from tests.extraction.helpers import job, save_table


@pytest.fixture
def config(tmp_path):
    """35 rows in four parts, written to tmp_path/run."""
    save_table(tmp_path / "train.parquet", 35)
    return job(tmp_path)
