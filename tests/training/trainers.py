"""Tiny Trainers, and the rows that a plain loop over their samples gives."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from gradmill import record
from tests.engine.reference import unsettled
from tests.tasks.hub import SETTINGS, WORDS

SAMPLES = 11
DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "dropout_rate", "attention_dropout")
DROPOUTS += ("dropout", "resid_pdrop", "embd_pdrop", "attn_pdrop")


def tiny(family, head, dropout=0.0, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SETTINGS.get(family, SETTINGS["llama"]) | settings)
    config.update({name: dropout for name in DROPOUTS if hasattr(config, name)})
    return unsettled(getattr(transformers, f"AutoModelFor{head}").from_config(config))


def next_tokens(tokens, index):
    """Some samples begin with a prompt that does not count."""
    return {"labels": [-100] * (index % 3) + tokens[index % 3 :]}


def one_class(tokens, index):
    return {"labels": index % 2}


def samples(targets=next_tokens, lengths=(4, 9)):
    draw = np.random.default_rng(0)
    texts = [draw.integers(3, len(WORDS), draw.integers(*lengths)).tolist() for _ in range(SAMPLES)]
    return [
        {"id": f"é{index}", "input_ids": text, "attention_mask": [1] * len(text), **targets(text, index)}
        for index, text in enumerate(texts)
    ]


def collate(features):
    batch = {}
    for name in features[0].keys() - {"id"}:
        values = [torch.tensor(feature[name]) for feature in features]
        padding = -100 if name == "labels" else 0
        batch[name] = pad_sequence(values, True, padding) if values[0].ndim else torch.stack(values)
    return batch


class Snapshots(transformers.TrainerCallback):
    """The weights that each optimizer step starts from."""

    def __init__(self):
        self.weights = {}

    def on_step_begin(self, args, state, control, model, **_):
        self.weights[state.global_step] = copy.deepcopy(model.state_dict())


def trainer_for(model, data, folder, make=transformers.Trainer, **arguments):
    """SGD with no clipping, because Adam and clipping both hide a wrong scale."""
    defaults = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "num_train_epochs": 1, "use_cpu": True}
    defaults |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    defaults |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder / "checkpoints", **defaults | arguments)
    return make(copy.deepcopy(model), arguments, collate, data, callbacks=[Snapshots()])


def model_loss(model, batch):
    return model(**batch).loss


def assert_rows_match_a_loop(table, model, data, weights, own_loss=model_loss, tolerance=2e-4):
    model, by_id = copy.deepcopy(model), {sample["id"]: sample for sample in data} | dict(enumerate(data))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert len(table) and set(table.status) == {"ok"}
    for row in table.itertuples():
        model.load_state_dict(weights[row.step])
        loss = own_loss(model, collate([by_id[row.sample_id]]))
        expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters, materialize_grads=True)])
        np.testing.assert_allclose([row.loss, row.grad_norm], [loss.item(), expected.norm()], rtol=tolerance)
        assert np.linalg.norm(row.gradient - expected.numpy()) <= tolerance * expected.norm()


def record_beside_a_plain_run(model, data, folder, id="id", **arguments):
    """Returns the table and the weights at each step, once the trained weights have proved equal to the bit."""
    make = partial(trainer_for, model, data, folder, **arguments)
    plain = make()
    plain.train()
    recorded = make()
    with record(recorded, folder / "run", form="full", id=id):
        recorded.train()
    torch.testing.assert_close(recorded.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert not all(map(torch.equal, plain.model.parameters(), model.parameters()))
    assert (folder / "run/_SUCCESS").exists()
    return pd.read_parquet(folder / "run"), recorded.pop_callback(Snapshots).weights
