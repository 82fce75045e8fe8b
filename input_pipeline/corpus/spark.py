"""The Spark engine. Messages travel by Spark's shuffle, and only sums come back to the driver."""

import operator
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from py4j.protocol import Py4JError
from pyspark import RDD, SparkConf, SparkContext, StorageLevel
from pyspark.errors import PySparkRuntimeError

import input_pipeline
from input_pipeline.corpus.engines import Received, Shuffled, ShuffleStep
from input_pipeline.io.errors import UserError

T = TypeVar("T")
_KeyValue = tuple[int, tuple[str, bytes]]


class SparkEngine:
    def __init__(self, master: str | None) -> None:
        """Without `master`, the one that spark-submit was given, or else this machine."""
        if not master and "PYSPARK_GATEWAY_PORT" not in os.environ:
            master = "local[*]"
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        conf = SparkConf().setAppName("pangu corpus")
        # In a checkout the package is not installed, and executors find it where the driver does.
        conf.setExecutorEnv("PYTHONPATH", str(Path(input_pipeline.__file__).parents[1]))
        if master:
            conf.setMaster(master)
        if master and re.match(r"local|spark://(localhost|127\.0\.0\.1):", master):
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
            conf.set("spark.driver.host", "127.0.0.1").set("spark.ui.enabled", "false")
        with _reported("could not start (it needs Java 17 or later, and a master that answers)"):
            self._context = SparkContext(conf=conf)
        self.workers = self._context.defaultParallelism

    def map_sum(self, function: Callable[[Any], T], tasks: Sequence[Any], label: str) -> T:
        with self._job(label):
            return self._context.parallelize(tasks, len(tasks)).map(function).treeReduce(operator.add)

    def shuffle(self, step: ShuffleStep, parts: int, data: Shuffled | None, label: str) -> Shuffled:
        sent = self._partitioned(parts, data).mapPartitionsWithIndex(partial(_shuffle_write, step))
        sent.persist(StorageLevel.DISK_ONLY)
        with self._job(label):
            topics = sent.mapPartitions(lambda some: [{topic for _, (topic, _) in some}]).reduce(operator.or_)
        if data:
            data.messages.unpersist()
        return Shuffled(frozenset(topics), sent)

    def reduce(self, step: Callable[[int, Received], T], parts: int, data: Shuffled | None, label: str) -> T:
        partitions = self._partitioned(parts, data)
        with self._job(label):
            results = partitions.mapPartitionsWithIndex(lambda part, some: [_run_step(step, part, some)])
            return results.treeReduce(operator.add)

    def close(self) -> None:
        self._context.stop()

    def _partitioned(self, parts: int, data: Shuffled | None) -> RDD:
        return data.messages.partitionBy(parts, int) if data else self._context.parallelize([], parts)

    @contextmanager
    def _job(self, label: str) -> Iterator[None]:
        with _reported(f"failed at '{label}'; the same command goes on from the finished shards"):
            self._context.setJobDescription(label)
            yield


@contextmanager
def _reported(what: str) -> Iterator[None]:
    try:
        yield
    except (Py4JError, PySparkRuntimeError) as error:
        causes = re.findall(r"^[: ]*[\w.]*(?:Error|Exception): (.+)", str(error), re.M)
        raise UserError(f"Spark {what}: {causes[-1] if causes else error}") from None


def _run_step(step: Callable[[int, Received], T], part: int, pairs: Iterable[_KeyValue]) -> T:
    own = [message for _, message in pairs]
    return step(part, lambda wanted: (pickle.loads(payload) for topic, payload in own if topic == wanted))


def _shuffle_write(step: ShuffleStep, part: int, pairs: Iterable[_KeyValue]) -> Iterator[_KeyValue]:
    for to, topic, payload in _run_step(step, part, pairs):
        yield to, (topic, pickle.dumps(payload, protocol=5))
