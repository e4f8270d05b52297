from .char_base import CharacterConfig


class CharRNNConfig(CharacterConfig):
    """torch's own recurrent layers over characters."""

    model_type = "char_rnn"
    title = "Character RNN"
    lora_targets = ("embed_tokens", "lm_head")

    # "rnn", "lstm" or "gru".
    cell: str = "lstm"
    # The size of each character's embedding.
    embedding_size: int = 32
    hidden_size: int = 192
    # Dropout on the embeddings and on the output of the last recurrent layer.
    hidden_dropout: float = 0.25

    def check(self) -> None:
        super().check()
        self.require_positive("embedding_size")
        if self.cell not in ("rnn", "lstm", "gru"):
            raise ValueError(f"cell must be rnn, lstm or gru, not {self.cell!r}")

    def card_facts(self) -> dict[str, object]:
        return {"Embedding width": self.embedding_size, "Recurrent cell": self.cell}
