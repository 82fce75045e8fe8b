import tempfile
from pathlib import Path

import pytest

from tests.launch.cluster import private_cluster


@pytest.fixture(scope="package")
def cluster():
    # A socket's path may have only 108 bytes, so this is not under pytest's own folder.
    with tempfile.TemporaryDirectory() as folder, private_cluster(Path(folder)) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def slurm(cluster):
    cluster.start_slurm()
    return cluster
