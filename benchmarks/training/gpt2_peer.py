"""The training peer: Transformers' GPT-2 at its fastest settings. Needs torch and transformers alone."""

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch's switch for huge pages

from transformers import GPT2Config, GPT2LMHeadModel


def gpt2(layers: int, hidden: int, heads: int, seq_len: int, vocab: int, dropout: float) -> GPT2LMHeadModel:
    config = GPT2Config(
        vocab_size=vocab,
        n_positions=seq_len,
        n_layer=layers,
        n_embd=hidden,
        n_head=heads,
        embd_pdrop=dropout,
        resid_pdrop=dropout,
        attn_pdrop=0.0,
        activation_function="gelu_pytorch_tanh",
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
        attn_implementation="sdpa",
    )
    return GPT2LMHeadModel(config).train()
