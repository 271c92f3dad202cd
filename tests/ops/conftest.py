"""Provides the cluster, selects the opt-in tests, and applies RUNLOG_TEST_FORBID_SKIPS."""

import os
import shutil
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from kubernetes_api import Cluster, run_cluster

# By marker: the option without which its tests are deselected.
OPT_IN_OPTIONS = {"operator_crd": "operator_crd", "ingress": "pod_address"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    with run_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--operator-crd",
        type=Path,
        metavar="FILE",
        help="validate the chart's FoundationDBCluster against the operator's CRD in FILE",
    )
    parser.addoption(
        "--pod-address",
        metavar="IP",
        help="test the Ingress, with a server on this local address that is not loopback",
    )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for marker, option in OPT_IN_OPTIONS.items():
        if config.getoption(option) is None:
            deselected = [item for item in items if item.get_closest_marker(marker)]
            config.hook.pytest_deselected(items=deselected)
            items[:] = [item for item in items if item not in deselected]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.skipped and "RUNLOG_TEST_FORBID_SKIPS" in os.environ:
        is_exempt = item.get_closest_marker("foundationdb") and not shutil.which("fdbserver")
        if not is_exempt:
            report.outcome = "failed"
            report.longrepr = f"RUNLOG_TEST_FORBID_SKIPS is set: {report.longreprtext}"
    return report
