from .char_base import CharacterConfig


class BigramConfig(CharacterConfig):
    """One table of next-character logits, whether counted or learned."""

    model_type = "char_bigram"
    title = "Character bigram"
    lora_targets = ("embed_tokens",)

    def check(self) -> None:
        self.hidden_size = self.vocab_size
        super().check()
