"""Generation and scoring.

Array names end in their shape, as in `model`, with these letters besides: N tokens of a step, W those of
them whose logits are wanted, S keys that a step can see, C slots of the KV cache, L layers, and for a matrix
O outputs, I inputs, G groups of inputs that share a scale.
"""
