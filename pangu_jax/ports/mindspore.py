"""The names that the authors' MindSpore code gives the weights."""

import dataclasses

from etils import epath

from ascend_bridge.released import read_weights
from pangu_jax.ports.naming import Naming
from pangu_jax.storage.model_folder import StoredModel

BEFORE_QUERY = Naming(
    port="MindSpore",
    tables={
        "word_embedding": "backbone.word_embedding.embedding_table",
        "position_embedding": "backbone.position_embedding.embedding_table",
        "query_embedding": "backbone.top_query_embedding.embedding_table",
    },
    final_norm="backbone.layernorm",
    layer="backbone.blocks.{}",
    query_layer="backbone.top_query_layer",
    parts={
        "attention_norm": "layernorm1",
        "ffn_norm": "layernorm2",
        "query": "attention.dense1",
        "key": "attention.dense2",
        "value": "attention.dense3",
        "attention_out": "attention.projection",
        "ffn_up": "output.mapping",
        "ffn_down": "output.projection",
    },
    norm_fields=("gamma", "beta"),
    stored_in_out=("attention_out", "ffn_up", "ffn_down"),
)
AFTER_QUERY = dataclasses.replace(
    BEFORE_QUERY,
    tables={
        **BEFORE_QUERY.tables,
        "word_embedding": "embedding_table",
        "position_embedding": "backbone.pangu_alpha_embedding.position_embedding.embedding_table",
    },
    query_layer=None,
)
END_ID, PAD_ID = 9, 6  # of the released vocabulary


def read_mindspore(source: epath.Path, strategy: epath.Path | None, num_heads: int | None) -> StoredModel:
    tensors = read_weights(source, strategy)
    after_query = set(AFTER_QUERY.tables.values()) - set(BEFORE_QUERY.tables.values())
    if after_query & tensors.keys():
        return AFTER_QUERY.imported(tensors, source, final_norm="after_query", num_heads=num_heads)
    return BEFORE_QUERY.imported(tensors, source, final_norm="before_query", num_heads=num_heads)
