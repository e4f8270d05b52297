from .gpt import GPTConfig


class GPTMiniConfig(GPTConfig):
    """C4 GPT-mini: stock GPT-2 at width 512 with six layers."""

    model_type = "gpt_mini"
    title = "GPT-mini"
    designers = (
        "The design is GPT-2 (Radford et al., 2019), after GiangSon-5's "
        "[C4 GPT-mini](https://huggingface.co/GiangSon-5/c4-gpt-mini-causallm)."
    )
    reported_figures = {
        "GiangSon-5/c4-gpt-mini-causallm": {"Validation perplexity": "93.52", "Test perplexity": "96.97"},
    }

    hidden_act: str = "gelu_pytorch_tanh"
