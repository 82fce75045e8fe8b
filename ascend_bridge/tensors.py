from input_pipeline.io.tensors import LazyTensor, listed, require_names, require_shapes, transpose

__all__ = ["LazyTensor", "listed", "require_names", "require_shapes", "transpose"]
