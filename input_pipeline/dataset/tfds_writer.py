"""Writing prepared documents as TensorFlow Datasets stores them, without TensorFlow."""

from collections.abc import Iterable, Sequence

import numpy as np
from etils import epath

from input_pipeline.io.output import scratch_folder, whole_file, write_whole
from input_pipeline.readers.tfds import load_tfds

_NAME = "documents"
RECORDS_PREFIX = f"{_NAME}-train.array_record-"


def records_name(index: int, count: int) -> str:
    digits = max(5, len(str(count)))
    return f"{RECORDS_PREFIX}{index:0{digits}d}-of-{count:0{digits}d}"


def write_records(path: epath.Path, documents: Iterable[bytes]) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter
    from tensorflow_datasets.proto import tf_example_pb2

    # One message, refilled, is many times faster than `features.serialize_example`.
    example = tf_example_pb2.Example()
    value = example.features.feature["ids"].bytes_list.value
    value.append(b"")
    with whole_file(path) as draft:
        try:
            writer = ArrayRecordWriter(str(draft), "group_size:1,uncompressed")
            for ids in documents:
                value[0] = ids
                writer.write(example.SerializeToString())
            writer.close()
        except RuntimeError as error:  # how it reports a full disk
            raise OSError(str(error).split(";")[0]) from None


def write_metadata(folder: epath.Path, dtype: np.dtype, record_counts: Sequence[int], size: int) -> None:
    tfds = load_tfds()
    ids = tfds.features.Tensor(shape=(None,), dtype=dtype.type, encoding="bytes")
    with scratch_folder() as scratch:
        info = tfds.core.DatasetInfo(
            builder=tfds.core.DatasetIdentity(_NAME, tfds.core.Version("1.0.0"), str(scratch), __name__),
            description="Whole documents as ids of tokenizer.model, each closed by the end token.",
            features=tfds.features.FeaturesDict({"ids": ids}),
            disable_shuffling=True,
        )
        info.set_file_format("array_record")
        info.set_splits(tfds.core.SplitDict([tfds.core.SplitInfo("train", list(record_counts), size)]))
        info.write_to_directory(scratch)
        for file in scratch.iterdir():
            write_whole(folder / file.name, file.read_bytes())
