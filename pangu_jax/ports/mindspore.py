"""The names that the authors' MindSpore code and MindFormers give the weights."""

import dataclasses
import logging

from etils import epath

from ascend_bridge.released import read_checkpoint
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
MINDFORMERS = dataclasses.replace(
    BEFORE_QUERY,
    tables={
        **BEFORE_QUERY.tables,
        "word_embedding": "backbone.embedding.word_embedding.embedding_table",
        "position_embedding": "backbone.embedding.position_embedding.embedding_table",
    },
)
# MindFormers' convert_weight.py replaces the three embeddings, and saves them under names of its own.
CONVERTED = dataclasses.replace(BEFORE_QUERY, tables={name: f"{name}_table" for name in BEFORE_QUERY.tables})
END_ID, PAD_ID = 9, 6  # of the released vocabulary

logger = logging.getLogger(__name__)


def read_mindspore(
    source: epath.Path, strategy: epath.Path | None, num_heads: int | None, final_norm: str | None
) -> StoredModel:
    """`final_norm` is used only for MindFormers, whose names do not tell it."""
    tensors, stages = read_checkpoint(source, strategy)
    naming = max(
        (BEFORE_QUERY, AFTER_QUERY, MINDFORMERS, CONVERTED),
        key=lambda each: len(tensors.keys() & each.tables.values()),
    )
    if naming is not MINDFORMERS:
        final_norm = "after_query" if naming is AFTER_QUERY else "before_query"
    elif final_norm is None:
        # MindFormers moves the norm behind the Query layer when it runs a pipeline, and keeps its name.
        final_norm = "after_query" if stages and stages > 1 else "before_query"
        if stages is None:
            logger.warning(
                "%s does not say where its final norm stands. Taking before_query, as in the released "
                "models; if MindFormers trained it with pipeline stages, pass --final_norm=after_query",
                source,
            )
    return naming.imported(tensors, source, final_norm=final_norm, num_heads=num_heads)
