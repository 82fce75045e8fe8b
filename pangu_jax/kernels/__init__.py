"""Every fast path, behind one chooser.

`interface.py` lists the operations that a device may replace, with their plain definitions as defaults.
`choice.py` fills that list in from `xla/`, `cpu/`, `hopper/` and `tpu/`, for training and for decoding.
Array names end in their shape, with the letters of `model` and `inference`.
"""
