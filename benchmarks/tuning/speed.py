"""`tune` beside Transformers' Trainer on the exported model: answer tokens a second, on short examples.

    python benchmarks/tuning/speed.py --model=RUN --data=DIR --out=DIR --peer_python=PATH/bin/python

`--data` holds the tuning tasks' folders. Both sides train every weight with AdamW and clipping on the same
prompts and answers, with the same examples a step on average. The peer has length-grouped batches, fused
AdamW and huge pages, and with `--compile` torch.compile. The first steps are left out on both sides.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def write_pairs(args: argparse.Namespace) -> tuple[float, float]:
    """As text for us, and as the same ids for the peer. Returns the examples and answer tokens of a row."""
    sys.path.insert(0, str(ROOT))
    from input_pipeline.dataset.examples import fill_rows
    from input_pipeline.io.files import as_path
    from pangu_jax.evaluation.catalog import TASKS
    from pangu_jax.evaluation.splits import tuning_split
    from pangu_jax.evaluation.template import fill
    from pangu_jax.storage.model_folder import open_model

    model, task, pairs, encoded = open_model(args.model), TASKS[args.task], [], []
    for item in tuning_split(task, as_path(args.data))[0]:
        texts = fill(task.template, item.slots, item.answers[0], split_at="answer")
        prompt, answer = map(model.tokenizer.encode, texts)
        if len(prompt + answer) < args.longest:
            pairs.append(json.dumps(dict(zip(("prompt", "completion"), texts, strict=True))))
            answer.append(model.end_id)
            encoded.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    (args.out / "pairs.jsonl").write_text("\n".join(pairs))
    (args.out / "ids.json").write_text(json.dumps(encoded))
    lengths = [len(each["input_ids"]) - 1 for each in encoded]
    answers = sum(label >= 0 for each in encoded for label in each["labels"])
    print(
        f"{len(pairs):,} pairs of {statistics.fmean(lengths):.1f} tokens, {answers / len(pairs):.1f} scored"
    )
    rows = len(fill_rows(lengths, model.config.seq_len))
    return len(pairs) / rows, answers / rows / model.config.seq_len


def ours(args: argparse.Namespace, scored_share: float) -> float:
    run = args.out / f"run-{time.time_ns()}"
    fields = {"train.steps": args.warmup + args.steps, "train.batch_size": args.rows, "train.eval_rows": 1}
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    main("tune", f"--model={args.model}", f"--input={args.out / 'pairs.jsonl'}", f"--workdir={run}", *flags)
    lines = (run / "metrics.jsonl").read_text().splitlines()[args.warmup :]
    return scored_share * statistics.harmonic_mean(json.loads(line)["tokens_per_second"] for line in lines)


def peer(args: argparse.Namespace) -> float:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    scored, ends = [], []

    def collate(examples: list[dict]) -> dict:
        """Padding is on the right, where causal attention needs no mask for it."""
        padded = {
            name: pad_sequence([torch.tensor(each[name]) for each in examples], True, fill)
            for name, fill in (("input_ids", 0), ("labels", -100))
        }
        scored.append(int((padded["labels"] >= 0).sum()))
        return padded

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    settings = TrainingArguments(
        args.out / "peer",
        per_device_train_batch_size=args.peer_batch,
        max_steps=args.warmup + args.peer_steps,
        train_sampling_strategy="group_by_length",
        optim="adamw_torch_fused",
        torch_compile=args.compile,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(
        args.out / "exported", trust_remote_code=True, use_cache=False
    )
    examples = json.loads((args.out / "ids.json").read_text())
    Trainer(model, settings, collate, examples, callbacks=[Clock()]).train()
    return sum(scored[args.warmup : len(ends)]) / (ends[-1] - ends[args.warmup - 1])


def main(*arguments: str) -> None:
    subprocess.run([sys.executable, ROOT / "main.py", *arguments], check=True, stdout=subprocess.DEVNULL)


def compare(args: argparse.Namespace) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    examples_a_row, scored_share = write_pairs(args)
    if not (args.out / "exported").exists():
        main("export", "--to=hf", f"--model={args.model}", f"--out={args.out / 'exported'}")
    batch = args.peer_batch or round(args.rows * examples_a_row)
    command = [args.peer_python, __file__, *sys.argv[1:], f"--peer_batch={batch}", "--is_peer"]
    theirs = float(subprocess.check_output(command, text=True).split()[-1])
    rate = ours(args, scored_share)
    print(
        f"answer tokens/s: ours {rate:,.0f}, Trainer {theirs:,.0f} at {batch} a batch; {rate / theirs:.2f}x"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--task", default="waimai")
    parser.add_argument("--longest", type=int, default=160, help="tokens of an example")
    parser.add_argument("--rows", type=int, default=4, help="of one of our steps")
    parser.add_argument("--warmup", type=int, default=4)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument(
        "--peer_steps", type=int, default=50, help="it goes from long to short every 50 steps"
    )
    parser.add_argument("--peer_batch", type=int, help="by default, the examples of one of our steps")
    parser.add_argument("--compile", action="store_true", help="give the peer torch.compile")
    parser.add_argument(
        "--peer_python", default=sys.executable, help="with torch, transformers and accelerate"
    )
    parser.add_argument("--is_peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    print(peer(arguments)) if arguments.is_peer else compare(arguments)
