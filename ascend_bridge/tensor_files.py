from ascend_bridge.ckpt import SUFFIXES
from ascend_bridge.ckpt import open_weights as TensorFile
from input_pipeline.io.tensor_file import SafetensorsWriter

__all__ = ["SUFFIXES", "SafetensorsWriter", "TensorFile"]
