"""Prometheus metrics for the runners, which have no route of their own and report to the daemon."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from orchestrator.runner.metrics import RunnerVitals


class RunnerCollector(Collector):
    def __init__(self, runners: int) -> None:
        self._totals = {index: RunnerVitals.idle(index) for index in range(runners)}

    def count(self, report: RunnerVitals) -> None:
        total = self._totals.setdefault(report.index, RunnerVitals.idle(report.index))
        total.lag.add(report.lag)
        total.cpu_s += report.cpu_s
        total.memory_bytes, total.tasks = report.memory_bytes, report.tasks

    def collect(self) -> Iterator[Metric]:
        name, labels = "paceline_runner_{}".format, ["runner"]
        lag = HistogramMetricFamily(name("event_loop_lag_seconds"), "How late a timer fired", labels=labels)
        cpu = CounterMetricFamily(name("cpu_seconds"), "CPU time, without its children's", labels=labels)
        memory = GaugeMetricFamily(name("resident_memory_bytes"), "Resident memory", labels=labels)
        tasks = GaugeMetricFamily(name("asyncio_tasks"), "Tasks on the event loop", labels=labels)
        for total in list(self._totals.values()):  # a scrape calls this on another thread
            index = str(total.index)
            total.lag.show_in(lag, index)
            cpu.add_metric([index], total.cpu_s)
            memory.add_metric([index], total.memory_bytes)
            tasks.add_metric([index], total.tasks)
        yield from (lag, cpu, memory, tasks)
