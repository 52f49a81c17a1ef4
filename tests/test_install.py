"""The wheel, the source archive and `pip install git+file://...`, each in a clean environment."""

import json
import os
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from gradmill import __version__
from tests.docs import ROOT
from tests.jobs.processes import run
from tests.jobs.project import Project

pytestmark = pytest.mark.install


def installed(kind):
    if "GRADMILL_INSTALLS" not in os.environ:
        pytest.skip("run `make test-install`")
    return Path(os.environ["GRADMILL_INSTALLS"]) / kind


def gradmill(kind, *arguments, **options):
    return run(*arguments, command=[installed(kind) / "bin/gradmill"], env={"PYTHONPATH": ""}, **options)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git", "lowest"])
def test_a_users_config_runs_beside_their_own_pipeline_and_jobs(kind, tmp_path):
    project = Project(tmp_path, rows=30, shard_rows=10)
    assert gradmill(kind, "--version").strip() == f"gradmill {__version__}"
    where = run(
        "-c",
        "import gradmill.jobs as jobs; print(jobs.__file__)",
        command=[installed(kind) / "bin/python"],
        cwd=tmp_path,
    )
    assert where.startswith(str(installed(kind)))
    gradmill(kind, "extract", "my.yaml", cwd=tmp_path)
    assert project.damage() == (0, 0, 0)


def test_the_examples_run_from_the_wheel(tmp_path):
    gradmill("wheel", "extract", cwd=tmp_path)
    assert json.loads(gradmill("wheel", "status", "runs/digits", "--json", cwd=tmp_path))["rows"] == 1797
    assert (pd.read_parquet(tmp_path / "runs/digits").status == "ok").all()
    gradmill("wheel", "value", cwd=tmp_path)
    assert len(list(tmp_path.glob("runs/*/scores/report.html"))) == 1


def test_the_lowest_versions_value_a_csv_with_text_ids(tmp_path):
    project = Project(tmp_path, rows=300, shard_rows=100)
    table = pd.DataFrame(project.inputs, columns=list("abcd")).assign(y=project.labels)
    table.assign(key=[f"row-{row}" for row in range(300)], shop="s").to_csv(tmp_path / "train.csv", index=False)
    overrides = [
        "data.path=train.csv",
        "data.input=[a,b,c,d]",
        "data.id=key",
        "data.keep=[shop]",
        "score.sum_by=[shop]",
    ]
    gradmill("lowest", "value", "my.yaml", "query.path=train.csv", *overrides, cwd=tmp_path)
    found = pd.read_parquet(project.output / "train")
    assert found.sample_id.tolist() == [f"row-{row}" for row in range(300)]
    assert project.damage(found.assign(sample_id=range(300))) == (0, 0, 0)
    assert pd.read_parquet(project.output / "scores/values").sample_id.equals(found.sample_id)


def test_a_missing_extra_names_its_install_command(tmp_path):
    Project(tmp_path, rows=8, shard_rows=4)
    overrides = ["model.build=null", "model.checkpoint=null", "model.pretrained=some/model"]
    printed = gradmill("wheel", "extract", "my.yaml", *overrides, cwd=tmp_path, expect=2)
    assert "pip install" in printed and "[hf]" in printed and "Traceback" not in printed


def test_the_wheel_holds_every_source_file_its_types_and_its_licence():
    (wheel,) = (installed("wheel") / "dist").glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    expected = {
        f"{package}/{file.relative_to(ROOT / folder)}"
        for folder, package in {
            "pipeline/gradmill": "gradmill",
            "jobs": "gradmill/jobs",
            "conf": "gradmill/conf",
        }.items()
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and file.suffix != ".pyc"
    }
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert {"gradmill/py.typed", f"gradmill-{__version__}.dist-info/licenses/LICENSE"} <= names
