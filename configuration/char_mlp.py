from .char_base import CharacterConfig


class CharMLPConfig(CharacterConfig):
    """Bengio et al.'s (2003) model: the embeddings of the last few characters feed one tanh layer."""

    model_type = "char_mlp"
    title = "Character MLP"
    lora_targets = ("up_proj",)

    # The size of each character's embedding.
    embedding_size: int = 10
    # Characters read for each prediction.
    context_size: int = 3
    hidden_size: int = 200
    # Normalize before the tanh.
    batch_norm: bool = False
    # False starts the tanh layer from unit normal weights, which saturate it.
    kaiming_init: bool = True

    def check(self) -> None:
        super().check()
        self.require_positive("embedding_size", "context_size")

    def card_facts(self) -> dict[str, object]:
        return {
            "Embedding width": self.embedding_size,
            "Characters read": self.context_size,
            "BatchNorm": self.batch_norm,
        }
