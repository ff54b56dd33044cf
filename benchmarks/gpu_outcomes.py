"""The pytest plugin of `make gpu-check`. It writes down each outcome as it comes, so that they outlive a timeout."""

import json
import os
import re
import warnings
from collections.abc import Generator
from pathlib import Path

import pytest
import torch
from gpu_build import fallback

Report = pytest.CollectReport | pytest.TestReport


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", help="the file to add a line of JSON to for each test")
    parser.addoption("--kernels-for", help="the device on which our kernels must be in use")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config))


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.path, self.device = Path(config.getoption("outcomes")), torch.device(config.getoption("kernels_for"))
        self.is_worker = hasattr(config, "workerinput")  # xdist passes a worker's reports on to the main process
        self.has_failed = False

    def write(self, outcome: str, name: str, reason: str = "") -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps([outcome, name, reason]) + "\n")

    def pytest_collection_finish(self) -> None:
        if reason := fallback(self.device):
            self.write("fell back", "", reason)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        if (text := str(warning_message.message)).startswith("torchdag could not"):
            self.write("fell back", "", text)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self) -> Generator[None, Report, Report]:
        return _skipped_if_a_package_is_missing((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Report, Report]:
        return _skipped_if_a_package_is_missing((yield))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.write("failed" if report.failed else "left out", report.nodeid, _reason(report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.has_failed |= report.failed
        if not self.is_worker and (report.when == "call" or not report.passed):
            lacks_package = report.skipped and "No module named" in _reason(report)
            self.write("left out" if lacks_package else report.outcome, report.nodeid, _reason(report))

    def pytest_runtest_logfinish(self) -> None:
        """After a bad access every CUDA call fails, and so would every later test. xdist starts a new worker."""
        if self.is_worker and self.has_failed and torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                os._exit(1)


def _skipped_if_a_package_is_missing(report: Report) -> Report:
    missing = r"^E +ModuleNotFoundError: (No module named '(?!torchdag\b).*')"
    if report.failed and (match := re.search(missing, report.longreprtext, re.MULTILINE)):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, match[1])
    return report


def _reason(report: Report) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    errors = re.findall(r"^E +(\S.*)", report.longreprtext, re.MULTILINE)
    return " ".join(errors[:2]) or report.longreprtext.strip().rpartition("\n")[2]
