from .char_base import CharacterConfig


class CharCNNConfig(CharacterConfig):
    """WaveNet-like causal convolutions of width 2, with dilations 1, 2, 4 and so on."""

    model_type = "char_cnn"
    title = "Character CNN"
    lora_targets = ("up_proj",)

    # The size of each character's embedding.
    embedding_size: int = 24
    hidden_size: int = 128
    num_hidden_layers: int = 3
    # Dropout between layers.
    hidden_dropout: float = 0.1

    def check(self) -> None:
        super().check()
        self.require_positive("embedding_size")

    def card_facts(self) -> dict[str, object]:
        return {"Embedding width": self.embedding_size}
