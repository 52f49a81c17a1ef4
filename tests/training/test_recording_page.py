import pandas as pd

from tests.docs import blocks


def test_the_snippets_of_the_recording_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks("docs/recording.md", "python"):
        exec(block, names)
    loop, trainer = pd.read_parquet("runs/loop"), pd.read_parquet("runs/trainer")
    assert sorted(loop.sample_id) == list(range(64))
    assert loop.grad_norm[-16:].tolist() == names["step"].norm.tolist()
    assert trainer.step.tolist() == [0] * 16 + [1] * 16
    assert set(trainer.sample_id) == {sample["id"] for sample in names["data"]}
