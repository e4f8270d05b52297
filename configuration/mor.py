from typing import Literal

from .base import TransformerConfig

ORIGINAL = "Girinath11's [Recursive Language Model](https://huggingface.co/Girinath11/recursive-language-model-48m)"


class MoRConfig(TransformerConfig):
    """Mixture of Recursion: `num_hidden_layers` base blocks, then one shared block run as often as a router says."""

    model_type = "mixture_of_recursion"
    title = "Mixture of Recursion"
    reported_figures = {
        "Girinath11/recursive-language-model-48m": {
            "Validation perplexity, with a router that sees later tokens": "98.86"
        },
    }
    isolates_documents = True
    is_routed = True
    extrapolates_depth = True

    rope_theta: float | None = 10000.0
    attention_dropout: float = 0.1
    activation_dropout: float = 0.1
    mlp_dropout: float = 0.1
    # Dropout inside the length router.
    router_dropout: float = 0.1
    # "length" reads the mean of the document so far; "token" reads each token's state before each recursion step.
    routing: Literal["length", "token"] = "length"
    # Recursion depths for short, medium and long text. Token routing may take any depth up to the largest.
    recursion_depths: tuple[int, ...] | list[int] = (1, 3, 5)
    # The mean recursion depth that token routing is trained towards.
    depth_budget: float = 2.5
    # The router's loss is added with this weight.
    router_loss_weight: float = 0.1

    def check(self) -> None:
        super().check()
        self.recursion_depths = list(self.recursion_depths)
        if len(self.recursion_depths) != 3 or not all(isinstance(n, int) and n > 0 for n in self.recursion_depths):
            raise ValueError(f"recursion_depths must be three whole numbers above 0, not {self.recursion_depths}")
        if self.routing == "token" and not 1 < self.depth_budget < self.max_depth:
            raise ValueError(f"depth_budget must be between 1 and {self.max_depth}, not {self.depth_budget}")

    def get_attribution(self) -> str:
        if self.routing == "token":
            return (
                f"The layout is {ORIGINAL}. Its router is replaced by one for each token, after "
                "[Mixture-of-Recursions](https://arxiv.org/abs/2507.10524) (Bae et al., 2025)."
            )
        return (
            f"The design is {ORIGINAL}. Its router reads the whole sequence; "
            "this one reads only the text so far, so that scores are causal."
        )

    def card_facts(self) -> dict[str, object]:
        by_token = f"1 to {self.max_depth}, chosen by each token"
        return {"Passes of the shared block": by_token if self.routing == "token" else self.recursion_depths}

    @property
    def expected_depth(self) -> float:
        if self.routing == "token":
            return self.depth_budget
        min_length, max_length = self.length_thresholds
        context = self.max_position_embeddings
        lengths = (min_length, max_length - min_length, context - max_length)
        return sum(length * depth for length, depth in zip(lengths, self.recursion_depths, strict=True)) / context

    @property
    def length_thresholds(self) -> tuple[float, float]:
        """Return the minimum and maximum length that the router should classify as medium."""
        scale = min(1.0, self.max_position_embeddings / 512)
        return 170 * scale, 340 * scale

    @property
    def max_depth(self) -> int:
        return max(self.recursion_depths)

    @property
    def cache_slots(self) -> int:
        if self.routing == "token":
            return self.num_hidden_layers + 1
        # Keys and values for each recursion step, the router's totals, and the output of each step but the last.
        return self.num_hidden_layers + 2 * self.max_depth

    @property
    def slots_per_pass(self) -> int:
        return 0 if self.routing == "token" else 1
