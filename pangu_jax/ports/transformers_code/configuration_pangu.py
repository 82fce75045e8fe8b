"""The settings of a PanGu-α model."""

from typing import Any

from transformers import PretrainedConfig


class PanguAlphaConfig(PretrainedConfig):
    """`num_hidden_layers` counts the Query layer. The defaults are those of the 2.6B model."""

    model_type = "pangu_alpha"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    def __init__(
        self,
        num_hidden_layers: int = 32,
        hidden_size: int = 2560,
        intermediate_size: int = 10240,
        num_attention_heads: int = 32,
        max_position_embeddings: int = 1024,
        vocab_size: int = 40000,
        final_norm: str = "before_query",
        activation_function: str = "gelu_pytorch_tanh",
        layer_norm_epsilon: float = 1e-5,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        initializer_range: float = 0.02,
        use_cache: bool = True,
        tie_word_embeddings: bool = True,
        **settings: Any,
    ) -> None:
        self.num_hidden_layers = num_hidden_layers
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.num_attention_heads = num_attention_heads
        self.max_position_embeddings = max_position_embeddings
        self.vocab_size = vocab_size
        self.final_norm = final_norm
        self.activation_function = activation_function
        self.layer_norm_epsilon = layer_norm_epsilon
        self.dropout = dropout
        self.attention_dropout = attention_dropout
        self.initializer_range = initializer_range
        self.use_cache = use_cache
        self.tie_word_embeddings = tie_word_embeddings
        super().__init__(**settings)
