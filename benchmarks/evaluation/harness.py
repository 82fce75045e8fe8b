"""`eval` beside lm-evaluation-harness: how long each takes on the same prompts, and whether they agree.

    python main.py export --to=hf --model=RUN --out=HF
    python benchmarks/evaluation/harness.py --model=RUN --hf=HF --data=DIR --shots=few --peer=PEER_PYTHON

Neither side's loading or compiling is timed. Our time includes building the prompts and the metrics.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2]))

import pangu_jax
from pangu_jax.evaluation.methods import Cloze, Generate
from pangu_jax.evaluation.run import Options, evaluate
from pangu_jax.evaluation.selection import select
from pangu_jax.evaluation.task import Task


def requests_for(model: Any, task: Task, samples: list[dict[str, Any]]) -> dict[str, Any]:
    """What the harness must be asked to do the same work, and our answers."""
    method = task.method
    if not isinstance(method, Generate):
        choices = [(sample["examples"], each) for sample in samples for each in sample["choices"]]
        pairs = [(examples + each["given"], each["scored"]) for examples, each in choices]
        return {"pairs": pairs, "logprobs": [each["logprob"] for _, each in choices], "prompts": []}
    settings: dict[str, Any] = {"until": [method.stop], "do_sample": method.top_k != 1}
    if settings["do_sample"]:
        settings |= {"temperature": method.temperature, "top_k": method.top_k, "top_p": method.top_p}
    prompts = []
    for sample in samples:
        gold = sample["gold"]
        length = max(len(gold), len(model.encode(gold))) if isinstance(method, Cloze) else method.max_tokens
        prompts.append((sample["prompt"], settings | {"max_gen_toks": length}))
    scored = [sample for sample in samples if "logprob" in sample]
    return {
        "pairs": [(sample["prompt"], sample["gold"]) for sample in scored],
        "logprobs": [sample["logprob"] for sample in scored],
        "prompts": prompts,
        "greedy": []
        if settings["do_sample"]
        else [(sample["prediction"], sample["gold"]) for sample in samples],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--hf", "--data", "--peer"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--tasks", default="all")
    parser.add_argument("--shots", default=0, type=lambda text: int(text) if text.isdecimal() else text)
    parser.add_argument("--limit", type=int, default=16, help="items a task")
    parser.add_argument("--candidates", type=int, default=32, help="fewer items where they would have more")
    args = parser.parse_args()

    model, options = pangu_jax.load(args.model), Options(shots=args.shots)
    model.engines[0].warm_up()
    jobs = {}
    for task, split in select(args.tasks.split(","), args.data, options)[0]:
        choices = len(task.method.sample_choices(split.items[0], options.seed).choices)
        count = min(args.limit, max(args.candidates // max(choices, 1), 1))
        # Other items and examples, so that the cache holds nothing of what is timed.
        evaluate(model, task, split._replace(items=split.items[-1:]), Options(shots=args.shots, seed=1))
        start = time.perf_counter()
        samples = evaluate(model, task, split._replace(items=split.items[:count]), options)
        jobs[task.name] = {"seconds": time.perf_counter() - start, **requests_for(model, task, samples)}

    command = [args.peer, str(Path(__file__).with_name("harness_peer.py")), args.hf]
    answers = json.loads(subprocess.check_output(command, input=json.dumps(jobs), text=True))
    totals = {"perplexity": [0.0, 0.0], "generation": [0.0, 0.0]}
    print("task          ours s  harness s  ratio  log-likelihood gap  same greedy  by batch size")
    for name, ours in jobs.items():
        theirs = answers[name]
        best = min(theirs["seconds"].values())
        total = totals["generation" if ours["prompts"] else "perplexity"]
        total[:] = total[0] + ours["seconds"], total[1] + best
        gaps = [abs(a - b) for a, b in zip(ours["logprobs"], theirs["logprobs"], strict=True)]
        same = [
            text[: len(gold)] == word
            for (word, gold), text in zip(ours.get("greedy", []), theirs["texts"], strict=False)
        ]
        gap, greedy = (
            f"{max(gaps):.1e} of {len(gaps)}" if gaps else "-",
            f"{sum(same)}/{len(same)}" if same else "-",
        )
        sweep = {size: round(seconds, 2) for size, seconds in theirs["seconds"].items()}
        times = f"{ours['seconds']:7.2f} {best:10.2f} {best / ours['seconds']:6.1f}"
        print(f"{name:12} {times} {gap:>19} {greedy:>12}  {sweep}")
    for kind, (ours_total, peer_total) in totals.items():
        if ours_total:
            print(f"{kind:12} {ours_total:7.2f} {peer_total:10.2f} {peer_total / ours_total:6.1f}")


if __name__ == "__main__":
    main()
