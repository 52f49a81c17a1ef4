import gc
import multiprocessing
import os
from functools import partial

import datasets
import numpy as np
import pandas as pd
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from accelerate.state import AcceleratorState
from torch import nn

from gradmill import Refusal, record
from tests.engine.reference import unsettled
from tests.training.trainers import (
    SAMPLES,
    Snapshots,
    assert_rows_match_a_loop,
    model_loss,
    next_tokens,
    one_class,
    record_beside_a_plain_run,
    samples,
    tiny,
    trainer_for,
)

CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")  # its name in earlier releases
    if name in transformers.TrainingArguments.__dataclass_fields__
)
CLASS_WEIGHTS = torch.tensor([0.2, 3.0])
TASKS = {
    "causal": ("llama", "CausalLM", next_tokens, {}),
    "tied": ("gpt2", "CausalLM", next_tokens, {}),
    "seq2seq": ("t5", "Seq2SeqLM", lambda tokens, index: {"labels": tokens[: 2 + index % 3]}, {}),
    "masked": ("bert", "MaskedLM", next_tokens, {}),
    "tags": ("bert", "TokenClassification", lambda tokens, index: {"labels": [t % 2 for t in tokens]}, {}),
    "classes": ("bert", "SequenceClassification", one_class, {}),
    "regression": ("bert", "SequenceClassification", lambda tokens, index: {"labels": index / 3}, {"num_labels": 1}),
    "labels": ("bert", "SequenceClassification", lambda tokens, index: {"labels": [1.0, index % 2]}, {}),
}


@pytest.fixture(autouse=True)
def quick_collections():
    """Each `train()` collects garbage, which would take most of these tests' time."""
    gc.freeze()
    yield
    gc.unfreeze()


def language_model(**settings):
    return tiny("llama", "CausalLM", **settings)


def classifier():
    return tiny("bert", "SequenceClassification")


def with_lora(model):
    return unsettled(peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")))


def token_losses(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def with_loss(loss):
    """Makes Trainers whose loss is `loss(model, outputs, labels)`."""

    class Custom(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model, model(**inputs), inputs["labels"])

    return Custom


@pytest.mark.parametrize("task", TASKS)
def test_rows_are_each_samples_own_gradient_and_training_is_unchanged(task, tmp_path):
    family, head, targets, settings = TASKS[task]
    model, data = tiny(family, head, **settings), samples(targets)
    table, weights = record_beside_a_plain_run(model, data, tmp_path)
    assert table.step.tolist() == [0] * 6 + [1] * 5
    assert sorted(table.sample_id) == sorted(sample["id"] for sample in data)
    assert_rows_match_a_loop(table, model, data, weights)


def test_a_loss_of_two_parts_that_count_different_labels(tmp_path):
    def two_parts(model, outputs, labels):
        even = labels.where(torch.arange(labels.shape[1]) % 2 == 0, -100)
        return token_losses(outputs.logits, labels) + 0.3 * token_losses(outputs.logits, even)

    model, data = language_model(), samples()
    table, weights = record_beside_a_plain_run(model, data, tmp_path, make=with_loss(two_parts))
    assert_rows_match_a_loop(table, model, data, weights, lambda m, batch: two_parts(m, m(**batch), batch["labels"]))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_label_smoothing(family, tmp_path):
    def smoothed(model, batch):
        return token_losses(model(**batch).logits, batch["labels"], label_smoothing=0.2)

    model, data = tiny(family, "CausalLM"), samples()
    table, weights = record_beside_a_plain_run(model, data, tmp_path, label_smoothing_factor=0.2)
    assert_rows_match_a_loop(table, model, data, weights, smoothed)


def test_a_loss_function_that_divides_by_the_steps_labels(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        return token_losses(outputs.logits, labels, reduction="sum") / num_items_in_batch

    model, data, make = language_model(), samples(), partial(transformers.Trainer, compute_loss_func=loss)
    table, weights = record_beside_a_plain_run(model, data, tmp_path, make=make)
    assert_rows_match_a_loop(table, model, data, weights)


def test_class_weights_cancel_as_in_a_batch_of_one(tmp_path):
    make = with_loss(lambda model, outputs, labels: F.cross_entropy(outputs.logits, labels, CLASS_WEIGHTS))
    model, data = classifier(), samples(one_class)
    table, weights = record_beside_a_plain_run(model, data, tmp_path, make=make)
    assert_rows_match_a_loop(table, model, data, weights)


@pytest.mark.parametrize("bf16", [False, True])
def test_lora_with_activation_checkpointing(bf16, tmp_path):
    model, data = with_lora(language_model(num_hidden_layers=2)), samples()
    table, weights = record_beside_a_plain_run(model, data, tmp_path, bf16=bf16, **{CHECKPOINTING: True})
    tolerance = 8 * torch.finfo(torch.bfloat16).eps if bf16 else 2e-4
    assert_rows_match_a_loop(table, model, data, weights, tolerance=tolerance)


def test_a_loss_scale_is_not_in_the_rows(tmp_path):
    def scaling(*arguments, **options):
        trainer = transformers.Trainer(*arguments, **options)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=1)
        return trainer

    model, data = language_model(), samples()
    table, weights = record_beside_a_plain_run(model, data, tmp_path, make=scaling)
    assert_rows_match_a_loop(table, model, data, weights)


def test_dropout_evaluation_and_a_last_batch_of_one_leave_training_unchanged(tmp_path):
    make = partial(transformers.Trainer, eval_dataset=samples()[:2])
    arguments = {"num_train_epochs": 2, "per_device_train_batch_size": 5, "eval_strategy": "epoch", CHECKPOINTING: True}
    table, _ = record_beside_a_plain_run(tiny("gpt2", "CausalLM", 0.3), samples(), tmp_path, make=make, **arguments)
    assert table.step.tolist() == [0] * 10 + [1] + [2] * 10 + [3]


@pytest.mark.parametrize(("kind", "id"), [("table", "id"), ("table", None), ("stream", "id")])
def test_ids_of_a_hugging_face_dataset(kind, id, tmp_path):
    model, data = language_model(), samples(lengths=(6, 7))
    dataset = datasets.Dataset.from_list(data)
    dataset = dataset.to_iterable_dataset() if kind == "stream" else dataset
    table, weights = record_beside_a_plain_run(model, dataset, tmp_path, id, max_steps=2)
    assert len(set(table.sample_id)) == SAMPLES
    assert_rows_match_a_loop(table, model, data, weights)


def test_a_sample_with_no_label_gets_a_status(tmp_path):
    model, data = language_model(), samples()
    data[4]["labels"] = [-100] * len(data[4]["labels"])
    table, weights = record_beside_a_plain_run(model, data, tmp_path)
    assert table[table.status != "ok"][["sample_id", "status"]].values.tolist() == [["é4", "no_target"]]
    assert_rows_match_a_loop(table[table.status == "ok"], model, data, weights)


def test_a_first_batch_with_no_label_does_not_pass_for_a_trial(tmp_path):
    data = samples(lengths=(6, 7))
    for index, sample in enumerate(data):
        sample["labels"] = [-100] * 6 if index < 3 else sample["input_ids"]
    trainer = trainer_for(language_model(), data, tmp_path, with_loss(time_major))
    trainer._get_train_sampler = torch.utils.data.SequentialSampler
    with pytest.raises(Refusal, match="depends on the others"), record(trainer, tmp_path / "run"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_resuming_from_a_checkpoint_gives_the_table_of_one_run(tmp_path):
    class Crash(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                raise KeyboardInterrupt

    def run(name, *callbacks, resume=False, checkpoint=None):
        arguments = {"gradient_accumulation_steps": 1, "save_strategy": "steps", "save_steps": 2}
        trainer = trainer_for(language_model(), samples(), tmp_path, **arguments)
        for callback in callbacks:
            trainer.add_callback(callback)
        with record(trainer, tmp_path / name, id="id", resume=resume):
            trainer.train(checkpoint and str(tmp_path / f"checkpoints/checkpoint-{checkpoint}"))
        return pd.read_parquet(tmp_path / name)

    with pytest.raises(KeyboardInterrupt):
        run("cut", Crash)
    assert not (tmp_path / "cut/_SUCCESS").exists()
    assert len(pd.read_parquet(tmp_path / "cut/part-00000.parquet")) == 6  # flushed for the checkpoint
    with pytest.warns(UserWarning, match="Steps 2 to 2 are already recorded"):
        resumed = run("cut", resume=True, checkpoint=2)
    pd.testing.assert_frame_equal(resumed, run("whole"))


def test_a_second_training_in_one_block_is_refused(tmp_path):
    trainer = trainer_for(language_model(), samples(), tmp_path, max_steps=1)
    with pytest.raises(Refusal, match="started again"), record(trainer, tmp_path / "run"):
        trainer.train()
        trainer.train()
    assert len(pd.read_parquet(tmp_path / "run")) == 6
    trainer.train()  # the hooks are gone


class Gathering(transformers.Trainer):
    """Its loss is outside the model, and it asks the other processes for a metric, as TRL's Trainers do."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.accelerator.gather_for_metrics(inputs["attention_mask"].sum(1))
        return token_losses(model(**inputs).logits, inputs["labels"])


def train_as_one_of_two(rank, folder, name):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    AcceleratorState._reset_state(reset_partial_state=True)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model, data, arguments, own_loss = language_model(), samples(), {}, model_loss
    if name == "lora":
        model, arguments = with_lora(model), {CHECKPOINTING: True}
    elif name == "own loss":
        arguments = {"make": Gathering}
    table, weights = record_beside_a_plain_run(model, data, folder, per_device_train_batch_size=2, **arguments)
    assert table.step.tolist() == [0] * 8 + [1] * 4  # accelerate repeats a sample to fill the last batch
    assert len(set(table.sample_id)) == SAMPLES
    assert_rows_match_a_loop(table, model, data, weights, own_loss)
    with pytest.raises(Refusal, match="already holds a run"), record(trainer_for(model, data, folder), folder / "run"):
        pass


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", ["plain", "lora", "own loss"])
def test_two_processes_write_one_run(name, tmp_path):
    fork = multiprocessing.get_context("fork")  # importing transformers again would take most of the time
    processes = [fork.Process(target=train_as_one_of_two, args=(rank, tmp_path, name)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]


def in_batch_negatives(model, outputs, labels):
    return F.cross_entropy(outputs.logits @ outputs.logits.T, torch.arange(len(labels)))


def tiny_penalty(model, outputs, labels):
    return outputs.loss + 1e-9 * model.bert.encoder.layer[0].intermediate.dense.weight.square().sum()


def time_major(model, outputs, labels):
    return F.cross_entropy(outputs.logits[:, :-1].transpose(0, 1).flatten(0, 1), labels[:, 1:].T.flatten())


def summed_tokens(model, outputs, labels):
    return token_losses(outputs.logits, labels, reduction="sum")


def with_batch_norm():
    model = classifier()
    model.classifier = nn.Sequential(nn.BatchNorm1d(8), model.classifier)
    return model


def packing(model, arguments, _, data, **options):
    return transformers.Trainer(model, arguments, transformers.DataCollatorWithFlattening(), data, **options)


def experts():
    return tiny("mixtral", "CausalLM", num_local_experts=3, output_router_logits=True)


REENTRANT = {CHECKPOINTING: True, f"{CHECKPOINTING}_kwargs": {"use_reentrant": True}}
REFUSED = {
    "negatives": (classifier, {"make": with_loss(in_batch_negatives)}, "depends on the others"),
    "penalty": (classifier, {"make": with_loss(tiny_penalty)}, "depends on the others"),
    "root": (classifier, {"make": with_loss(lambda model, outputs, labels: outputs.loss.sqrt())}, "with Sqrt"),
    "constant": (classifier, {"make": with_loss(lambda model, outputs, labels: outputs.loss + 1)}, "not a mean"),
    "batch norm": (with_batch_norm, {}, "BatchNorm"),
    "time major": (language_model, {"make": with_loss(time_major)}, "depends on the others"),
    "sum": (language_model, {"make": with_loss(summed_tokens)}, "not a mean"),
    "router": (experts, {}, "balancing loss|depends on the others"),
    "packing": (language_model, {"make": packing}, "packs them"),
    "reentrant": (language_model, REENTRANT, "use_reentrant=False"),
    "batch size": (language_model, {"auto_find_batch_size": True}, "auto_find_batch_size=False"),
}


@pytest.mark.filterwarnings("ignore:The samples cannot be separated")
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_exact_is_refused_before_the_first_step(name, tmp_path):
    make_model, arguments, message = REFUSED[name]
    model = make_model()
    trainer = trainer_for(model, samples(next_tokens if model.can_generate() else one_class), tmp_path, **arguments)
    with pytest.raises(Refusal, match=message), record(trainer, tmp_path / "run"):
        trainer.train()
    assert trainer.state.global_step == 0 and all(parameter.grad is None for parameter in trainer.model.parameters())
    assert not list(tmp_path.glob("run/*.parquet")) and not (tmp_path / "run/_SUCCESS").exists()


def picked_tokens(model, outputs, labels):
    return token_losses(outputs.logits, labels, reduction="none")[labels[:, 1:].flatten() >= 0].mean()


@pytest.mark.parametrize("loss", [picked_tokens, lambda *arguments: summed_tokens(*arguments) / len(arguments[2])])
def test_a_loss_that_passes_on_equal_lengths_is_refused_once_they_differ(loss, tmp_path):
    data = samples(lengths=(6, 7))[:4]
    for sample, prompt in zip(data, (3, 3, 2, 4)):
        sample["labels"] = [-100] * prompt + sample["input_ids"][prompt:]
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    trainer = trainer_for(language_model(), data, tmp_path, with_loss(loss), **arguments)
    trainer._get_train_sampler = torch.utils.data.SequentialSampler
    with pytest.raises(Refusal, match="cannot be told"), record(trainer, tmp_path / "run"):
        trainer.train()
    assert pd.read_parquet(tmp_path / "run").sample_id.tolist() == [0, 1]


@pytest.mark.parametrize("as_dataset", [list, datasets.Dataset.from_list])
def test_an_unknown_id_column_is_refused(as_dataset, tmp_path):
    trainer = trainer_for(language_model(), as_dataset(samples()), tmp_path)
    with pytest.raises(Refusal, match=r"no column 'idx'.*Did you mean id"), record(trainer, tmp_path / "run", id="idx"):
        trainer.train()


def test_norms_are_the_default_form(tmp_path):
    tables = {}
    for form in (None, "full"):
        trainer = trainer_for(language_model(), samples(), tmp_path)
        with record(trainer, tmp_path / str(form), form):
            trainer.train()
        tables[form] = pd.read_parquet(tmp_path / str(form))
    assert "gradient" not in tables[None]
    np.testing.assert_allclose(tables[None].grad_norm, np.linalg.norm(np.stack(tables["full"].gradient), axis=1), 1e-5)
    assert trainer.pop_callback(Snapshots).weights.keys() == set(tables[None].step)
