from .gpt import GPTConfig


class IndicGPTConfig(GPTConfig):
    """The Hindi and Nepali GPTs. The defaults are the 24k models."""

    model_type = "indic_gpt"
    title = "GPT"
    designers = "The design is Prateek-Tiwari10's [Hindi and Nepali models](https://huggingface.co/Prateek-Tiwari10/LMA_phase2)."
    reported_figures = {
        "Prateek-Tiwari10/LMA_phase2/24k/hindi": {"Test nats per token": "3.5341", "Test bits per byte": "0.4883"},
        "Prateek-Tiwari10/LMA_phase2/24k/nepali": {"Test nats per token": "3.9183", "Test bits per byte": "0.4315"},
    }

    vocab_size: int = 24000
    hidden_size: int = 448
    num_hidden_layers: int = 7
    intermediate_size: int = 1792
