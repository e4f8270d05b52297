from .base import TransformerConfig


class GPTConfig(TransformerConfig):
    """GPT-2's layout: learned positions, pre-LayerNorm and biases."""

    scaled_residual_init = True

    # Dropout on the embeddings.
    embedding_dropout: float = 0.1
    attention_dropout: float = 0.1
    attention_output_dropout: float = 0.1
    mlp_dropout: float = 0.1
