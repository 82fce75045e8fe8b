"""What MindSpore and the Ascend chips cannot follow. It is refused or named at export, never dropped."""

from collections.abc import Iterator

from ascend_bridge.runner.plan import ASCEND_910, ASCEND_910B, Parallel, Recipe, RunPlan
from ascend_bridge.runner.shape import ModelShape
from input_pipeline.io.errors import UserError
from input_pipeline.io.tensors import listed

FASTEST_DTYPE = {ASCEND_910: "float16", ASCEND_910B: "bfloat16"}


def checked_plan(hardware: str, model: ModelShape, parallel: Parallel, recipe: Recipe) -> RunPlan:
    """`parallel` must already divide the model and the batch."""
    if hardware == ASCEND_910 and recipe.dtype == "bfloat16":
        raise UserError("the first Ascend 910 has no bfloat16; pass --config.train.dtype=float16")
    if parallel.microbatches < parallel.pipeline:
        raise UserError(
            f"MindSpore's pipeline needs a microbatch for each stage, but parallel.microbatches="
            f"{parallel.microbatches} is less than parallel.pipeline={parallel.pipeline}"
        )
    fused = hardware == ASCEND_910B and _why_not_fused(model, parallel, recipe) is None
    return RunPlan(hardware=hardware, fused_attention=fused, model=model, parallel=parallel, recipe=recipe)


def notes(plan: RunPlan) -> Iterator[str]:
    """Where the runner gives the same numbers as JAX by other means, at some cost in memory or time."""
    if plan.hardware == ASCEND_910B and not plan.fused_attention:
        reason = _why_not_fused(plan.model, plan.parallel, plan.recipe)
        yield f"attention is not fused, since {reason}"
    if plan.vocabulary_split != plan.parallel.tensor:
        yield f"the word embedding stays whole: parallel.tensor does not divide {plan.model.vocab_size:,} ids"
    if plan.parallel.optimizer_shard and plan.parallel.data > 1:
        matrices = {name: shape for name, shape in plan.model.parameters().items() if len(shape) == 2}
        if whole := [name for name, shape in matrices.items() if not plan.layout_of(name, shape).shard_size]:
            yield f"no optimizer shard for {listed(whole)}: MindSpore needs the replicas to divide the rows"


def why_no_flash_attention(head_size: int, dtype: str, attention_dropout: float) -> str | None:
    """Under any plan. The limits are those that MindSpore documents, and its compiler checks none of them."""
    if dtype == "float32":
        return "the kernel takes only float16 and bfloat16"
    if head_size % 16 or head_size > 512:
        return "the kernel takes a head size that is a multiple of 16, up to 512"
    if attention_dropout:
        return "the kernel's masks for model.attention_dropout would not follow the run's seed"
    return None


def _why_not_fused(model: ModelShape, parallel: Parallel, recipe: Recipe) -> str | None:
    rows = recipe.batch_size // (parallel.data * parallel.microbatches)
    if model.num_heads // parallel.tensor > 256 or rows > 2000 or model.seq_len > 512_000:
        return "on one chip, the kernel takes at most 256 heads, and 2,000 rows of 512,000 tokens"
    head_size = model.hidden_size // model.num_heads
    return why_no_flash_attention(head_size, recipe.dtype, recipe.attention_dropout)
