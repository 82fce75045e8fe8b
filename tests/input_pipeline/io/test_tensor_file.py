import io
import random

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.tensor_file import DTYPE_NAMES, Entry, TensorFile, write_safetensors


def random_slice(rng, size):
    return slice(*sorted(rng.randint(0, size + 2) for _ in range(2)), rng.choice([None, 2]))


def test_the_library_and_we_read_each_others_files(tmp_path):
    tensors = {name: np.arange(24).reshape(2, 3, 4).astype(dtype) for dtype, name in DTYPE_NAMES.items()}
    tensors |= {"scalar": np.array(7, "f4"), "empty": np.zeros((0, 3), ml_dtypes.bfloat16)}
    safetensors.numpy.save_file(tensors, tmp_path / "theirs", {"note": "好"})
    theirs = TensorFile(epath.Path(tmp_path / "theirs"))
    write_safetensors(tmp_path / "ours", theirs.tensors(), theirs.metadata)
    with safetensors.safe_open(tmp_path / "ours", "numpy") as ours:
        assert ours.metadata() == {"note": "好"}
        for name, expected in tensors.items():
            np.testing.assert_array_equal(theirs.read(name), expected, strict=True)
            np.testing.assert_array_equal(ours.get_tensor(name), expected, strict=True)


@pytest.mark.parametrize("cuts", [[], [5, 6, 100]])
def test_slices_are_numpys_also_of_a_tensor_that_is_stored_in_parts(tmp_path, cuts):
    array, rng = np.arange(11 * 5, dtype="i4").reshape(11, 5), random.Random(0)
    content, spans = io.BytesIO(), []
    for part in np.split(array.reshape(-1).view("u1"), cuts):
        content.write(b"gap")
        spans.append((content.tell(), content.write(part.tobytes())))
    (tmp_path / "file").write_bytes(content.getvalue())

    class InParts(TensorFile):
        def _index(self, file, size):
            return {"x": Entry(array.shape, array.dtype, tuple(spans))}

    tensor = InParts(epath.Path(tmp_path / "file")).tensors()["x"]
    for _ in range(200):
        index = tuple(random_slice(rng, size) for size in array.shape[: rng.randint(0, 2)])
        np.testing.assert_array_equal(tensor[index], array[index], strict=True)


def test_a_file_of_any_other_length_is_refused(tmp_path):
    content = safetensors.numpy.save({"x": np.ones(5, "f4")})
    for changed in (content + b"\0", *(content[:length] for length in range(len(content)))):
        (tmp_path / "file").write_bytes(changed)
        with pytest.raises(UserError, match="file is truncated, damaged or not a safetensors file"):
            TensorFile(epath.Path(tmp_path / "file"))
