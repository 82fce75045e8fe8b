"""The runner's `generate` and `score` on real MindSpore: run on the CPU, and compiled for both chips."""

import json
import math
import runpy
import shutil
from dataclasses import replace

import numpy as np
import pytest

import pangu_jax
from ascend_bridge.runner.inference.plan import GIB
from ascend_bridge.runner.plan import RunPlan
from pangu_jax.ports.ascend_inference import add_runner, inference_plan
from pangu_jax.ports.importing import import_weights
from tests import reference
from tests.ascend_bridge import environment, stand_ins
from tests.ascend_bridge.graph_simulator import TENSOR_TYPES
from tests.ascend_bridge.runs import exported, exported_for_inference
from tests.inference.models import SHAPE, small_tokenizer
from tests.ports.checkpoints import random_model

pytestmark = environment.needs_mindspore


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_released_tokenizer_and_float16_give_the_golden_ids(shared, tmp_path):
    golden, model = shared / "golden/text", tmp_path / "model"
    import_weights(
        "mindspore", golden / "model.ckpt", model, 2, tokenizer_file=shared / "released/vocab.model"
    )
    export = exported_for_inference(tmp_path / "export", model)
    records, texts = (
        json_lines((golden / "expected.jsonl").read_text()),
        f"--input={golden / 'expected.jsonl'}",
    )
    assert len(records) > 3  # so that slots are used again

    flags = "--temperature=0", "--max_tokens=12", "--streams=3", "--json"
    answers = json_lines(environment.printed(export, "generate", texts, *flags))
    assert [answer["ids"] for answer in answers] == [record["greedy_ids"] for record in records]
    in_jax = pangu_jax.load(model).generate([x["text"] for x in records], temperature=0, max_tokens=12)
    assert answers == [{"text": x.text, "ids": x.ids, "finish_reason": x.finish_reason} for x in in_jax]

    scores = json_lines(environment.printed(export, "score", texts, "--dtype=float32"))
    for score, record in zip(scores, records, strict=True):
        assert score["ids"] == record["ids"]
        assert score["logprobs"] == pytest.approx(record["logprobs"], abs=1e-4)


def test_the_rank_files_of_a_training_export_generate_and_score_as_jax_does(tmp_path):
    """Its context is no multiple of the prefill's chunk, and the scored text is longer still."""
    config = replace(SHAPE, num_layers=2, seq_len=300, final_norm="after_query")
    random_model(tmp_path / "model", config, tokenizer := small_tokenizer())
    plan = {"data": 2, "tensor": 2, "pipeline": 2, "microbatches": 2, "optimizer_shard": True}
    values = {f"parallel__{name}": x for name, x in plan.items()} | {"train__batch_size": 4}
    export = exported(tmp_path / "export", model=tmp_path / "model", data__sources="synthetic", **values)
    assert RunPlan.read(export / "run_plan.json").parallel.chips == 8
    in_jax = pangu_jax.load(tmp_path / "model")

    settings = {"temperature": 0, "repetition_penalty": 1.5, "max_tokens": 40}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    expected = in_jax.generate("春天\n来了", **settings).text
    assert len(set(expected)) > 5
    assert environment.printed(export, "generate", r"--prompt=春天\n来了", *flags) == expected + "\n"

    texts = ["春天 ▁来了，𠀀。" * 30, "春"]
    assert len(tokenizer.encode(texts[0])) > 1.5 * config.seq_len
    (file := tmp_path / "texts.txt").write_text("\n\n".join(texts), "utf-8-sig", newline="\r\n")
    scores = json_lines(environment.printed(export, "score", f"--input={file}"))
    for score, wanted in zip(scores, in_jax.score(texts), strict=True):
        assert score["ids"] == wanted.ids and score["logprobs"] == pytest.approx(wanted.logprobs, abs=0.02)
        assert score["perplexity"] == pytest.approx(wanted.perplexity, rel=2e-3)


# Factors on the tensors whose names hold these. No weight leaves float16's range, but activations do.
OVERFLOWS = {
    "feed-forward and residual": {"ffn_up": 3e4, "ffn_down": 1e3},
    "keys and values": {".key.": 5e4, ".query.": 2e-5, ".value.": 5e4, "attention_out.kernel": 2e-5},
    "logits": {"word_embedding": 5e4},
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("small"), replace(SHAPE, num_layers=2, seq_len=16)
    random_model(folder / "model", config)
    return exported_for_inference(folder / "export", folder / "model"), config


def test_weights_that_overflow_plain_float16_give_the_float64_answer(small, tmp_path):
    export, config = shutil.copytree(small[0], tmp_path / "export"), small[1]
    ids, expected = np.random.default_rng(0).integers(config.vocab_size, size=config.seq_len + 1), {}
    (export / "cases").mkdir()
    for case, factors in OVERFLOWS.items():
        weights = {
            name: x * math.prod(factor for part, factor in factors.items() if part in name)
            for name, x in reference.random_weights(config).items()
        }
        assert max(np.abs(x).max() for x in weights.values()) < 65504
        np.savez(export / f"cases/{case}.npz", ids=ids, **weights)
        logits = reference.document_logits(config, weights, ids[:-1])
        logprobs = logits[np.arange(config.seq_len), ids[1:]] - np.logaddexp.reduce(logits, -1)
        expected[case] = pytest.approx(logprobs, abs=2e-3 * np.abs(logits).max())
    environment.script("overflow.py", export, cwd=tmp_path)
    found = json.loads((export / "found.json").read_text())
    for case in OVERFLOWS:
        assert not math.isfinite(found[case]["naive_loss"]), case
        assert found[case]["safe"] == expected[case], case
    assert found["worst"] == pytest.approx(20480 * 3e30, rel=1e-3)


def test_the_self_check_stops_a_chip_that_would_answer_wrongly(small, tmp_path):
    export = shutil.copytree(small[0], tmp_path / "export")
    source = export / "runner/inference/scaled.py"
    source.write_text(source.read_text().replace("self.key_positions > ", "self.key_positions > 1 + "))
    (tmp_path / "ids.jsonl").write_text('{"ids": [1, 2, 3]}')
    result = environment.runner(export, "score", f"--input={tmp_path / 'ids.jsonl'}")
    assert result.returncode and "self-check failed: in float16 prefill" in result.stdout
    assert "logprobs" not in result.stdout


def bytes_of(tensor):
    return math.prod(tensor.dims) * np.dtype(TENSOR_TYPES[tensor.data_type]).itemsize


def memory_of(graph, primitives):
    """The parameters' bytes, and the most that results take at once, each living until its last use."""
    sizes, sources = {}, {}  # a result that only refers to others keeps those alive
    for node in graph.node:
        kind, name = primitives.get(node.op_type.removeprefix("REF::")), node.output[0]
        inherited = set().union(*(sources.get(x, ()) for x in node.input))
        if kind in ("UpdateState", "ScatterNdUpdate"):  # they order effects, and write in place
            sources[name] = set()
        elif kind in ("Load", "Depend", "MakeTuple", "TupleGetItem"):
            sources[name] = inherited
        else:
            tensors = (x for attribute in node.attribute for x in attribute.tensors)
            sizes[name], sources[name] = (
                sum(bytes_of(x) for x in tensors if x.data_type in TENSOR_TYPES),
                {name},
            )
    last_use = {
        x: n for n, node in enumerate(graph.node) for given in node.input for x in sources.get(given, ())
    }
    change = np.zeros(len(graph.node) + 1, np.int64)
    for n, node in enumerate(graph.node):
        change[n] += (size := sizes.get(node.output[0], 0))
        change[last_use.get(node.output[0], len(graph.node) - 1) + 1] -= size
    return sum(map(bytes_of, graph.parameter)), change.cumsum().max()


@pytest.mark.parametrize(
    ("hardware", "slots", "graphs"), [("ascend910", 5, ["prefill", "decode"]), ("ascend910b", 16, ["decode"])]
)
def test_13b_compiles_for_one_chip_and_fits_it(hardware, slots, graphs, tmp_path, tmp_path_factory):
    plan = inference_plan(pangu_jax.load_config("13b").model, None, 9, hardware)
    add_runner(tmp_path, plan, None)
    variables = stand_ins.variables(tmp_path_factory, hardware)
    environment.script("compile_decoder.py", tmp_path, *graphs, cwd=tmp_path, **variables)
    schema = runpy.run_path(environment.PACKAGE / "train/mind_ir_pb2.py")["ModelProto"]
    for name in graphs:
        model = schema.FromString((tmp_path / f"{name}.mindir").read_bytes())
        primitives = {primitive.name: primitive.op_type for primitive in model.primitives}
        held, working = memory_of(model.graph, primitives)
        print(f"{hardware} {name}: {held / GIB:.2f} GiB held, {working / GIB:.2f} GiB working")
        caches = [list(x.dims) for x in model.graph.parameter if x.name.endswith("entries")]
        assert not model.functions and caches == [[slots, 40, 1024, 128]] * 80
        assert 24 * GIB < held + working < plan.bytes_needed(slots, "float16") < plan.memory_gib * GIB
        products = [x for x in model.graph.node if "MatMul" in primitives.get(x.op_type[5:], "")]
        assert len(products) == 8 * 40 + 1
        assert {TENSOR_TYPES[t.data_type] for x in products for a in x.attribute for t in a.tensors} == {"f2"}
