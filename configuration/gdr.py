from .base import TransformerConfig


class GDRConfig(TransformerConfig):
    """Grade-decomposed recurrence. Arm A has neither flag, B has `use_loop`, C has `use_gdr` and D has both."""

    model_type = "gdr"
    title = "GDR"
    designers = (
        "The design is grade-decomposed recurrence from [HAGI](https://github.com/ShmidtS/HAGI), "
        "as ablated by [NAME0x0](https://huggingface.co/NAME0x0/hagi-ablation-a)."
    )
    reported_figures = {
        f"NAME0x0/hagi-ablation-{arm}": {"Loss on 819,200 tokens of training data": loss}
        for arm, loss in {"a": "3.4880", "b": "3.4852", "c": "3.4771", "d": "3.4702"}.items()
    }
    rms_norm = True
    gated_mlp = True
    linear_bias = False
    extrapolates_depth = True

    vocab_size: int = 49152
    hidden_size: int = 768
    num_attention_heads: int = 12
    num_key_value_heads: int | None = 4
    max_position_embeddings: int = 1024
    hidden_act: str = "silu"
    norm_eps: float = 1e-6
    rope_theta: float | None = 10000.0
    num_hidden_layers: int = 12
    # Blocks before the loop.
    perception_layers: int = 4
    # Blocks after the loop. The rest of num_hidden_layers are the reasoning blocks inside it.
    expression_layers: int = 4
    # Run the reasoning blocks several times.
    use_loop: bool = False
    # The loop's iterations.
    loop_count: int = 3
    # Update the Clifford grades before each iteration.
    use_gdr: bool = False
    # False silences the two geometric-product terms and keeps their weights (arm D-nogeo).
    geo_interaction: bool = True
    # Channels of the scalar, vector, bivector and trivector grades; the rest pass through.
    grade_sizes: tuple[int, ...] | list[int] = (64, 192, 192, 64)
    # The fraction of the scalar grade that an update keeps.
    scalar_momentum: float = 0.9
    # The fraction of the vector grade that an update keeps.
    vector_momentum: float = 0.5

    def check(self) -> None:
        super().check()
        self.require_positive("loop_count", "perception_layers", "expression_layers")
        if self.reasoning_layers < 1:
            raise ValueError("num_hidden_layers must exceed perception_layers + expression_layers")
        self.grade_sizes = sizes = list(self.grade_sizes)
        if self.use_gdr and (len(sizes) != 4 or min(sizes) < 1 or sizes[1] % 8 or sum(sizes) > self.hidden_size):
            raise ValueError(
                f"grade_sizes must be four sizes that fit in hidden_size ({self.hidden_size}), "
                f"the second a multiple of 8, not {sizes}"
            )

    def card_facts(self) -> dict[str, object]:
        grades = f"yes, {'with' if self.geo_interaction else 'without'} the geometric product"
        return {
            "Looped core": f"{self.loop_count} iterations" if self.use_loop else False,
            "Clifford grades": grades if self.use_gdr else False,
        }

    @property
    def reasoning_layers(self) -> int:
        return self.num_hidden_layers - self.perception_layers - self.expression_layers

    @property
    def iterations(self) -> int:
        return self.loop_count if self.use_loop else 1

    @property
    def max_depth(self) -> int | None:
        return self.loop_count if self.use_loop else None

    @property
    def cache_slots(self) -> int:
        return self.num_hidden_layers + (self.iterations - 1) * self.reasoning_layers

    @property
    def slots_per_pass(self) -> int:
        return self.reasoning_layers
