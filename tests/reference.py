"""PanGu-α in float64 NumPy, one document at a time. It shares no code with the product."""

import numpy as np


def random_weights(config, seed=0, std=0.15):
    """Large enough, with non-zero biases, that a wrong activation or a missing term shows."""
    rng = np.random.default_rng(seed)
    d, f = config.hidden_size, config.ffn_size
    shapes = {
        "word_embedding": (config.vocab_size, d),
        "position_embedding": (config.seq_len, d),
        "query_embedding": (config.seq_len, d),
    }
    norms = ["final_norm"]
    for n in range(config.num_layers):
        norms += [f"layers.{n}.attention_norm", f"layers.{n}.ffn_norm"]
        kernels = dict.fromkeys(["query", "key", "value", "attention_out"], (d, d))
        for name, shape in (kernels | {"ffn_up": (d, f), "ffn_down": (f, d)}).items():
            shapes |= {f"layers.{n}.{name}.kernel": shape, f"layers.{n}.{name}.bias": shape[1:]}
    shapes |= {f"{norm}.{part}": (d,) for norm in norms for part in ("scale", "bias")}
    return {
        name: (rng.normal(0, std, shape) + name.endswith("scale")).astype(np.float32)
        for name, shape in shapes.items()
    }


def document_logits(config, weights, ids):
    w = {name: np.asarray(value, np.float64) for name, value in weights.items()}
    length = len(ids)

    def norm(name, x):
        unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return unit * w[f"{name}.scale"] + w[f"{name}.bias"]

    def linear(name, x):
        return x @ w[f"{name}.kernel"] + w[f"{name}.bias"]

    x = w["word_embedding"][ids] + w["position_embedding"][:length]
    for n in range(config.num_layers):
        layer, top = f"layers.{n}", n == config.num_layers - 1
        if top and config.final_norm == "before_query":
            x = norm("final_norm", x)
        h = norm(f"{layer}.attention_norm", x)
        q = linear(f"{layer}.query", w["query_embedding"][:length] if top else h)
        k, v = linear(f"{layer}.key", h), linear(f"{layer}.value", h)
        heads = []
        for columns in np.split(np.arange(config.hidden_size), config.num_heads):
            scores = q[:, columns] @ k[:, columns].T / np.sqrt(len(columns))
            odds = np.tril(np.exp(scores))
            heads.append(odds / odds.sum(1, keepdims=True) @ v[:, columns])
        x = x + linear(f"{layer}.attention_out", np.hstack(heads))
        u = linear(f"{layer}.ffn_up", norm(f"{layer}.ffn_norm", x))
        x = x + linear(f"{layer}.ffn_down", u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))))
    if config.final_norm == "after_query":
        x = norm("final_norm", x)
    return x @ w["word_embedding"].T


def row_logits(config, weights, ids, positions):
    documents = np.split(ids, np.flatnonzero(positions == 0)[1:])
    return np.vstack([document_logits(config, weights, document) for document in documents])


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def loss(config, weights, rows):
    logits = np.stack(
        [row_logits(config, weights, *row) for row in zip(rows.ids, rows.positions, strict=True)]
    )
    logprobs = np.take_along_axis(log_softmax(logits), rows.targets[..., None], -1)[..., 0]
    return -(logprobs * rows.weights).sum() / rows.weights.astype(np.float64).sum()
