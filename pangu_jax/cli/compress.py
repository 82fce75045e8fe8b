"""Write a smaller copy of a model.

Prints the size before and after and, given text, the change in perplexity. The copy stays small in memory
too, and works in every command that takes --model.
"""

import argparse
import math

from input_pipeline.io.errors import UserError
from pangu_jax.cli._flags import add_inputs
from pangu_jax.cli._model_flags import add_model, each_record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    formats = "float16", "bfloat16", "int8", "int4"
    parser.add_argument("--to", required=True, choices=formats, help="the number type of the matrices")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new model folder")
    add_inputs(parser, "text to measure perplexity on", required=False)
    parser.add_argument(
        "--max_tokens", type=int, default=50_000, metavar="N", help="how much of it to use (default: 50000)"
    )


def run(args: argparse.Namespace) -> None:
    from input_pipeline.io.files import as_path
    from input_pipeline.io.output import require_unused
    from pangu_jax.compression import compress, perplexity
    from pangu_jax.inference.api import LanguageModel
    from pangu_jax.inference.loading import stored_bytes
    from pangu_jax.storage.model_folder import open_model

    original = open_model(args.model)
    require_unused(as_path(args.out))
    texts, room = [], args.max_tokens
    if args.input:  # first, so that bad text is refused before anything is written
        model = LanguageModel(original, streams=1)
        for ids in each_record(args.input, model.encode):
            if room <= 0:
                break
            texts.append(ids[: room + 1])
            room -= len(texts[-1][1:])
        if room == args.max_tokens:
            raise UserError(
                "perplexity needs --max_tokens above 0, and a record of two tokens or more in --input"
            )
        before = perplexity(model.score(texts))
        del model
    compress(original, args.to, args.out)
    smaller = open_model(args.out)
    size, weights = stored_bytes(smaller), sum(math.prod(x.shape) for x in smaller.weights.values())
    print(
        f"size: {stored_bytes(original) / 1e6:,.2f} MB → {size / 1e6:,.2f} MB "
        f"(1/{stored_bytes(original) / size:.2f}, {8 * size / weights:.2f} bits a weight)"
    )
    if texts:
        after = perplexity(LanguageModel(smaller, streams=1).score(texts))
        print(
            f"perplexity over {args.max_tokens - room:,} tokens: "
            f"{before:.3f} → {after:.3f} ({after / before - 1:+.3%})"
        )
