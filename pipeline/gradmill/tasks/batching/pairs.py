"""A prompt with a chosen and a rejected answer, as two sequences of tokens."""

from gradmill.tasks.batching.batch import REJECTED
from gradmill.tasks.batching.chat import is_chat, messages_of
from gradmill.tasks.batching.token_ids import Tokens, is_text
from gradmill.tasks.batching.tokens import Row, TokenEncoder


class PairEncoder(TokenEncoder):
    def _encode(self, row: Row) -> Tokens:
        chosen, rejected = (self._answered(row, row[role]) for role in ("chosen", "rejected"))
        return chosen | {REJECTED + key: values for key, values in rejected.items()}

    def _answered(self, row: Row, answer: object) -> Tokens:
        prompt = row["input"]
        if is_chat(answer):  # many datasets repeat the prompt at the start of each answer's messages
            asked, messages = messages_of(prompt, "user"), messages_of(answer, "assistant")
            answer = messages[len(asked) :] if messages[: len(asked)] == asked else messages
        elif self.reads_pairs and is_text(prompt) and is_text(answer):
            return self._finished(self._source({"input": prompt, "pair": answer}), row)
        return self._finished(self._causal({**row, "target": answer}), row)
