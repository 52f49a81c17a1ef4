"""Each target token's own loss and parameter gradient, and the gradient at each input token, in an LSTM."""

import torch
import torch.nn.functional as F
from torch import nn

import gradmill


class CharacterModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(128, 16), nn.LSTM(16, 32, batch_first=True), nn.Linear(32, 128)


def losses(model, ids):
    embedded = model.embed(ids[:, :-1])
    tokens = F.cross_entropy(model.head(model.lstm(embedded)[0]).mT, ids[:, 1:], reduction="none")
    real = ids[:, 1:] != 0
    mean = (tokens * real).sum(1) / real.sum(1)
    return gradmill.Losses(mean, input=embedded, input_mask=real, tokens=tokens, token_mask=real)


model = CharacterModel()
texts = ["grist", "to the mill"]
ids = nn.utils.rnn.pad_sequence([torch.tensor(list(text.encode())) for text in texts], batch_first=True)

extra = ["token_loss", "token_gradient", "input_gradient"]
result = gradmill.Engine(model, losses, form="norm", extra=extra)(ids)
for character, loss, norm in zip(texts[1][1:], result.extra["token_loss"][1], result.extra["token_gradient"][1]):
    print(f"{character!r}: loss {loss:.2f}, gradient norm {norm:.2f}")
