"""What scoring refuses, and how it resumes."""

import numpy as np
import pandas as pd
import pytest

from gradmill.api import score
from gradmill.errors import Refusal, RunFailed, RunLocked
from gradmill.store.lock import Lock
from gradmill.store.manifest import Parameter
from gradmill.valuation.config import ScoreConfig, ScoreOutput
from gradmill.valuation.folder import ScoresFolder
from gradmill.valuation.scoring import Scoring
from tests.extraction.helpers import Scripted, in_process
from tests.valuation.synthetic import random_gradients, run_scoring, write_run

TRAIN, QUERY = random_gradients(0, 40, 6), random_gradients(1, 5, 6)
SKETCH = {"dim": 6, "seed": 0, "version": 1}


@pytest.fixture
def config(tmp_path):
    train, query = write_run(tmp_path / "train", TRAIN, part_rows=15), write_run(tmp_path / "query", QUERY)
    return ScoreConfig(train=train, query=query, output=ScoreOutput(str(tmp_path / "scores"), shard_rows=10))


@pytest.mark.parametrize(
    ("train", "query", "message"),
    [
        ({"fingerprints": {"weights": "a"}}, {"fingerprints": {"weights": "b"}}, "weights: not the same"),
        ({}, {"settings": {"model.dtype": "bfloat16"}}, "model.dtype: None and 'bfloat16'"),
        ({}, {"layout": [Parameter("fc.bias", (6,), 0, 6)]}, r"only one of them has fc.bias\[6\], fc.weight\[6\]"),
        ({}, {"form": "sketch", "sketch": SKETCH}, "gradient.form: full and sketch"),
        ({"form": "sketch", "sketch": SKETCH}, {"form": "sketch", "sketch": SKETCH | {"seed": 1}}, "seed: 0 and 1"),
        ({"facts": {"classes": ["a", "b", "c"]}}, {"facts": {"classes": ["a", "c"]}}, "classes: a, b, c and a, c"),
        ({"form": "norm"}, {}, "norms only"),
        ({}, {"kind": "recording"}, "recorded during training"),
        ({}, {"failed": range(5)}, "No row of .* has a gradient"),
        ({"kept": {"Value": np.arange(40)}}, {}, "keeps Value"),
    ],
)
def test_runs_that_cannot_be_compared(tmp_path, train, query, message):
    with pytest.raises(Refusal, match=message):
        score(
            write_run(tmp_path / "t", TRAIN, **train), write_run(tmp_path / "q", QUERY, **query), output=tmp_path / "s"
        )
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("lost", "message"), [("_SUCCESS", "unfinished"), ("part-00001.parquet", "00001.* is missing")]
)
def test_unfinished_and_damaged_runs(tmp_path, config, lost, message):
    (tmp_path / "train" / lost).unlink()
    with pytest.raises(Refusal, match=message):
        run_scoring(config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "influnce"}, "Did you mean influence"),
        ({"method": "trak"}, "task.margin=true"),
        ({"damping": 0}, "positive"),
        ({"damping": float("nan")}, "positive"),
        ({"top_k": 0}, "1 or more"),
        ({"sum_by": ["source"]}, r"data.keep=\[source\]"),
        ({"query_group": "task"}, "the query run does not keep"),
        ({"checkpoints": [{"train": "other"}]}, "not both"),
    ],
)
def test_bad_options(config, options, message):
    with pytest.raises(Refusal, match=message):
        score(config.train, config.query, output=config.output.path, **options)


@pytest.mark.parametrize(
    ("other", "message"),
    [({"ids": np.arange(40)[::-1]}, "same ids in the same order"), ({"fingerprints": {"data": "b"}}, "different data")],
)
def test_checkpoints_of_other_samples(tmp_path, config, other, message):
    checkpoints = [{"train": config.train}, {"train": write_run(tmp_path / "other", TRAIN, **other)}]
    with pytest.raises(Refusal, match=message):
        score(checkpoints=checkpoints, output=tmp_path / "s")


def test_other_folders_are_left_alone(tmp_path, config):
    (tmp_path / "mine/values").mkdir(parents=True)
    (tmp_path / "mine/values/part-00000.parquet").write_text("mine")
    for output, message in ((config.train, "other than scores"), (tmp_path / "mine", "not scores")):
        with pytest.raises(Refusal, match=message):
            score(config.train, output=output, overwrite=True)
    assert (tmp_path / "mine/values/part-00000.parquet").read_text() == "mine"


def test_scores_inside_a_run_and_groups_of_lists(tmp_path):
    run = write_run(tmp_path / "t", TRAIN, kept={"tags": [["a"]] * 40})
    with pytest.raises(Refusal, match="inside the run"):
        score(run, output=tmp_path / "t/scores")
    with pytest.raises(Refusal, match="Cannot group by tags"):
        score(run, output=tmp_path / "t2", sum_by="tags")


@pytest.mark.parametrize(
    ("gradients", "options", "message"),
    [
        (0 * TRAIN, {}, "all zero"),
        (np.float32(1e25 * TRAIN), {}, "too large to square in float32"),
        (np.float32(1e25 * TRAIN), {"method": "dot"}, "Overflow"),
        (np.ones((4, 3)), {"damping": 1e-30}, "Raise damping"),
    ],
)
def test_numbers_out_of_range_fail_and_can_be_mended(tmp_path, gradients, options, message):
    run = write_run(tmp_path / "t", gradients)
    with pytest.raises(RunFailed, match=message):
        score(run, run, output=tmp_path / "s", **options)
    assert len(score(run, run, output=tmp_path / "s", method="cosine").values()) == len(gradients)


@pytest.mark.parametrize("survived", range(8))
def test_resuming_repeats_no_piece_and_changes_nothing(tmp_path, config, survived):
    done = []

    def work(stage, worker, dies=False):
        for item in stage.items:
            if dies and len(done) == survived:
                raise KeyboardInterrupt
            worker.run(item)
            done.append(item)

    with pytest.raises(KeyboardInterrupt):
        run_scoring(config, Scripted(lambda stage, worker: work(stage, worker, dies=True)))
    assert not (tmp_path / "scores/_SUCCESS").exists()
    resumed = run_scoring(config, Scripted(work))
    run_scoring(config, Scripted(work))
    assert len(done) == len(set(done)) == 8
    config.output.path = str(tmp_path / "undisturbed")
    undisturbed = run_scoring(config)
    pd.testing.assert_frame_equal(resumed.values(), undisturbed.values(), check_exact=True)
    pd.testing.assert_frame_equal(resumed.neighbors(), undisturbed.neighbors(), check_exact=True)


def test_changes_are_refused_until_overwritten(tmp_path, config):
    run_scoring(config)
    (tmp_path / "scores/notes.txt").write_text("mine")
    other = write_run(tmp_path / "other", TRAIN[:12])
    with pytest.raises(Refusal, match="top_k was 10 and is now 3; train has changed"):
        score(other, config.query, output=config.output.path, top_k=3)
    score(other, output=config.output.path, overwrite=True)
    assert len(pd.read_parquet(tmp_path / "scores/values")) == 12
    assert not (tmp_path / "scores/neighbors").exists()
    assert (tmp_path / "scores/notes.txt").read_text() == "mine"
    assert Scoring(config, in_process(), data=(None, None)).produce().manifest["rows"] == 40


@pytest.mark.parametrize("name", ["values/part-00001.parquet", "report.html", "_SUCCESS"])
def test_lost_results_are_made_again(tmp_path, config, name):
    run_scoring(config)
    content = (tmp_path / "scores" / name).read_bytes()
    (tmp_path / "scores" / name).unlink()
    run_scoring(config)
    assert (tmp_path / "scores" / name).read_bytes() == content


def test_damaged_intermediate_results_are_never_used(tmp_path, config):
    def dies_after_all(stage, worker):
        for item in stage.items:
            worker.run(item)
        if stage.title == "Scoring":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_scoring(config, Scripted(dies_after_all))
    for cut in (next((tmp_path / "scores/_work").glob("*scores*")), tmp_path / "scores/values/part-00002.parquet"):
        cut.write_bytes(cut.read_bytes()[:300])
    for _ in range(2):
        with pytest.raises(RunFailed, match="was damaged"):
            run_scoring(config)
    assert run_scoring(config).values()["sample_id"].tolist() == list(range(40))


def test_a_second_job_on_the_folder(config):
    with Lock(ScoresFolder(config.output.path)), pytest.raises(RunLocked):
        run_scoring(config)


def test_a_worker_that_outlives_its_driver_leaves_newer_scores_alone(tmp_path, config):
    left = []

    def dies(stage, worker):
        left.extend([worker, stage.items[0]])
        raise KeyboardInterrupt

    config.method = "dot"
    with pytest.raises(KeyboardInterrupt):
        run_scoring(config, Scripted(dies))
    newer = score(config.train, config.query, output=config.output.path, method="cosine").values()
    with pytest.raises(RunFailed, match="no longer holds"):
        left[0].run(left[1])
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "scores/values"), newer)


def test_trak_needs_margins_in_the_query_run_too(tmp_path, config):
    train = write_run(tmp_path / "margins", TRAIN, config={"task": {"margin": True}})
    with pytest.raises(Refusal, match="query holds those of the loss"):
        score(train, config.query, output=tmp_path / "s", method="trak")
