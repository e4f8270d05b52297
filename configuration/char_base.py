from .base import ZooConfig


class CharacterConfig(ZooConfig):
    """A character-level model. The default vocabulary is a boundary token and a to z."""

    isolates_documents = True
    head_bias = True

    vocab_size: int = 27
    num_hidden_layers: int = 1
    max_position_embeddings: int = 32
    tie_word_embeddings: bool = False
    character_level: bool = True

    @property
    def cache_slots(self) -> int:
        return 1
