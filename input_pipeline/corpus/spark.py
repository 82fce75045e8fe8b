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
from input_pipeline.corpus.engines import Inbox, Mail, Sender
from input_pipeline.io.errors import UserError

T = TypeVar("T")
_Envelope = tuple[int, tuple[str, bytes]]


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

    def total(self, function: Callable[[Any], T], tasks: Sequence[Any], label: str) -> T:
        with self._job(label):
            return self._context.parallelize(tasks, len(tasks)).map(function).treeReduce(operator.add)

    def exchange(self, step: Sender, parts: int, mail: Mail | None, label: str) -> Mail:
        sent = self._inboxes(parts, mail).mapPartitionsWithIndex(partial(_post, step))
        sent.persist(StorageLevel.DISK_ONLY)
        with self._job(label):
            topics = sent.mapPartitions(lambda some: [{topic for _, (topic, _) in some}]).reduce(operator.or_)
        if mail:
            mail.messages.unpersist()
        return Mail(frozenset(topics), sent)

    def conclude(self, step: Callable[[int, Inbox], T], parts: int, mail: Mail | None, label: str) -> T:
        inboxes = self._inboxes(parts, mail)
        with self._job(label):
            results = inboxes.mapPartitionsWithIndex(lambda part, some: [_deliver(step, part, some)])
            return results.treeReduce(operator.add)

    def close(self) -> None:
        self._context.stop()

    def _inboxes(self, parts: int, mail: Mail | None) -> RDD:
        return mail.messages.partitionBy(parts, int) if mail else self._context.parallelize([], parts)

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


def _deliver(step: Callable[[int, Inbox], T], part: int, envelopes: Iterable[_Envelope]) -> T:
    letters = [letter for _, letter in envelopes]
    return step(part, lambda wanted: (pickle.loads(payload) for topic, payload in letters if topic == wanted))


def _post(step: Sender, part: int, envelopes: Iterable[_Envelope]) -> Iterator[_Envelope]:
    for to, topic, payload in _deliver(step, part, envelopes):
        yield to, (topic, pickle.dumps(payload, protocol=5))
