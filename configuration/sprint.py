from .base import TransformerConfig


class SprintConfig(TransformerConfig):
    """Rotary positions, normalized queries and keys, squared ReLU and a head of its own."""

    model_type = "sprint"
    title = "Sprint"
    designers = (
        "The design is slmzoo's own, from parts that "
        "[modded-nanogpt](https://github.com/KellerJordan/modded-nanogpt) showed to learn quickly."
    )
    linear_bias = False

    vocab_size: int = 32768
    tie_word_embeddings: bool = False
    hidden_act: str = "relu2"
    rope_theta: float | None = 10000.0
    # LayerNorm on queries and keys.
    qk_norm: bool = True
    # Rows of a hashed table for each token with the one before it, added before each block. 0: none.
    pair_embeddings: int = 0
    # Rows of a table that is added to each block's attention values, usually one for each token. 0: none.
    value_embeddings: int = 0
    # How many tokens a convolution mixes before the attention and before the MLP. 0: none.
    token_mixing: int = 0
    # A learned gate on each head's output.
    head_gates: bool = False
    # How many tokens each one attends to, so that a model trained on short rows can read a long context. None: all.
    attention_window: int | None = None
    # Dropout on the embeddings.
    embedding_dropout: float = 0.0
    # The fraction of tokens whose pair embedding is dropped.
    pair_dropout: float = 0.0
    mlp_dropout: float = 0.1
    attention_output_dropout: float = 0.1

    def check(self) -> None:
        super().check()
        if min(self.pair_embeddings, self.value_embeddings) < 0 or self.token_mixing not in (0, *range(2, 9)):
            raise ValueError("pair_embeddings and value_embeddings must be at least 0, and token_mixing 0 or 2 to 8")
        if self.attention_window is not None:
            self.require_positive("attention_window")

    def card_facts(self) -> dict[str, object]:
        return {
            "Normalized queries and keys": self.qk_norm,
            "Attention window": self.attention_window,
            "Rows for pairs of tokens": self.pair_embeddings or None,
            "Rows of value embeddings": self.value_embeddings or None,
            "Tokens mixed by convolution": self.token_mixing or None,
            "Gated heads": self.head_gates or None,
        }

    @property
    def lookback(self) -> int:
        """How many tokens back the mixing and the pairs read."""
        return max(self.token_mixing - 1, min(self.pair_embeddings, 1))

    @property
    def cache_slots(self) -> int:
        # Each block's keys and values; its two mixings' inputs; and the token ids.
        return self.num_hidden_layers * (3 if self.token_mixing else 1) + min(self.lookback, 1)
