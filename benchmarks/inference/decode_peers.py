"""The peers of `decode.py`, each at GPT-2 of the 350M shape. It imports nothing of this project.

Prints one JSON object of tokens a second. llama.cpp needs `llama-cpp-python`, built for this processor
(which is its default), and `gguf`.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

LAYERS, WIDTH, FFN, HEADS, POSITIONS, VOCABULARY = 24, 1024, 4096, 16, 1024, 40_000
PROMPT, NEW, LONG_PROMPT = 32, 128, 512
CORES = len(os.sched_getaffinity(0))

# Runs prompts [B, T] and yields once after each new token of all rows.
Decode = Callable[[np.ndarray, int], Any]


def measure(decode: Decode, batches: tuple[int, ...] = (1, 8), prefill: bool = True) -> dict[str, float]:
    """Decoding is timed from the first new token to the last, and prefill up to the first."""
    random = np.random.default_rng(0)

    def moments(batch: int, prompt: int, new: int) -> list[float]:
        prompts = random.integers(10, VOCABULARY, (batch, prompt))
        return [time.perf_counter(), *(time.perf_counter() for _ in decode(prompts, new))]

    rates = {}
    for batch in batches:
        moments(batch, PROMPT, 2)
        start, *tokens = moments(batch, PROMPT, NEW)
        rates[f"batch {batch}"] = batch * (NEW - 1) / (tokens[-1] - tokens[0])
        rates[f"batch {batch}, fastest tenth"] = batch / np.percentile(
            np.diff(tokens), 10
        )  # the least disturbed
        rates[f"batch {batch}, with its prompts"] = batch * NEW / (tokens[-1] - start)
    for length in (PROMPT, LONG_PROMPT) if prefill else ():
        rates[f"prefill of {length}"] = length / min(np.diff(moments(1, length, 1))[0] for _ in range(2))
    return rates


def transformers_rates() -> dict[str, float]:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=WIDTH,
        n_layer=LAYERS,
        n_head=HEADS,
        activation_function="gelu_pytorch_tanh",
    )
    with torch.device("meta"):
        model = GPT2LMHeadModel(config)
    model = model.to_empty(device="cpu").eval().requires_grad_(False)
    model.tie_weights()
    noise = torch.randn(VOCABULARY * WIDTH) * 0.02
    for weight in model.parameters():
        weight.copy_(noise[: weight.numel()].view_as(weight))

    @torch.inference_mode()
    def decode(prompts: np.ndarray, new: int) -> Any:
        ids, cache = torch.tensor(prompts), None
        for _ in range(new):
            out = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            ids, cache = out.logits.argmax(-1), out.past_key_values
            yield

    return measure(decode, prefill=False)


def llama_cpp_rates() -> dict[str, float]:
    """The better of flash attention on and off, for each figure."""
    import llama_cpp as llama

    llama.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(Path(folder) / "gpt2.gguf")
        model = llama.llama_model_load_from_file(
            f"{folder}/gpt2.gguf".encode(), llama.llama_model_default_params()
        )
        batch = llama.llama_batch_init(LONG_PROMPT, 0, 1)

        def rates(flash_attention: int) -> dict[str, float]:
            settings = llama.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max, settings.flash_attn_type = 8 * 768, 8, flash_attention
            settings.n_threads = settings.n_threads_batch = CORES
            context = llama.llama_init_from_model(model, settings)

            def decode(ids: np.ndarray, new: int) -> Any:
                llama.llama_memory_clear(llama.llama_get_memory(context), False)
                position = 0
                for _ in range(new):
                    length, batch.n_tokens = ids.shape[1], ids.size
                    for n, ((row, column), token) in enumerate(np.ndenumerate(ids)):
                        batch.token[n], batch.pos[n], batch.logits[n] = (
                            token,
                            position + column,
                            column == length - 1,
                        )
                        batch.n_seq_id[n], batch.seq_id[n][0] = 1, row
                    if llama.llama_decode(context, batch):
                        raise RuntimeError("llama_decode failed")
                    logits = (
                        llama.llama_get_logits_ith(context, n) for n in range(length - 1, ids.size, length)
                    )
                    ids = np.array([[np.ctypeslib.as_array(row, (VOCABULARY,)).argmax()] for row in logits])
                    position += length
                    yield

            return measure(decode)

        off, on = rates(0), rates(1)
    return {name: max(off[name], on[name]) for name in off}


def write_gguf(path: Path) -> None:
    import gguf

    writer, random, q8_0 = (
        gguf.GGUFWriter(path, "gpt2"),
        np.random.default_rng(0),
        gguf.GGMLQuantizationType.Q8_0,
    )
    writer.add_block_count(LAYERS)
    writer.add_context_length(POSITIONS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FFN)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_eps(1e-5)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)

    def noise(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32) * 0.02

    shapes = {
        "attn_qkv": (3 * WIDTH, WIDTH),
        "attn_output": (WIDTH, WIDTH),
        "ffn_up": (FFN, WIDTH),
        "ffn_down": (WIDTH, FFN),
    }
    matrices = {name: gguf.quantize(noise(*shape), q8_0) for name, shape in shapes.items()}
    writer.add_tensor("token_embd.weight", gguf.quantize(noise(VOCABULARY, WIDTH), q8_0), raw_dtype=q8_0)
    writer.add_tensor("position_embd.weight", noise(POSITIONS, WIDTH))
    norms = ["output_norm"]
    for layer in range(LAYERS):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        for name, matrix in matrices.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", matrix, raw_dtype=q8_0)
            writer.add_tensor(f"blk.{layer}.{name}.bias", noise(len(matrix)))
    for name in norms:
        writer.add_tensor(f"{name}.weight", 1 + noise(WIDTH))
        writer.add_tensor(f"{name}.bias", noise(WIDTH))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    print(json.dumps({"transformers": transformers_rates, "llama.cpp": llama_cpp_rates}[sys.argv[1]]()))
