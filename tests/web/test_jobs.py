"""`JobManager`, with real child processes."""

import os
import time
from contextlib import closing

import pytest

from nearshot.errors import NearshotError, NotFound
from nearshot.progress import logger
from nearshot.web.jobs import JobManager, JobStage
from tests.support.waiting import wait_until


def get_process_id(library):
    return os.getpid()


def raise_nearshot_error(library):
    raise NearshotError("Expected failure.")


def crash_process(library):
    os._exit(3)


def report_progress_then_sleep(library):
    logger.info("Sleeping.")
    with library.context.progress("Outer", 5, "files") as advance_outer:
        with library.context.progress("Inner", None, "batches"):
            advance_outer(2)
        advance_outer(1)
        time.sleep(600)


@pytest.fixture
def job_manager(library, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)  # Child processes import this module.
    with closing(JobManager(library.path, "cpu")) as manager:
        yield manager


def test_job_state_reports_success_error_and_crash(job_manager):
    successful_job = job_manager.start_job("index", get_process_id)
    failed_job = job_manager.start_job("train", raise_nearshot_error)
    crashed_job = job_manager.start_job("trash", crash_process)
    jobs = [successful_job, failed_job, crashed_job]
    wait_until(lambda: all(job.state != "running" for job in jobs))

    assert successful_job.state == "done"
    assert job_manager.get_result("index").value != os.getpid()
    assert (failed_job.state, failed_job.error_message) == ("failed", "Expected failure.")
    assert crashed_job.state == "failed"
    assert "ended unexpectedly with exit code 3" in crashed_job.error_message
    with pytest.raises(NotFound):
        job_manager.get_result("train")


def test_running_job_reports_progress_and_can_be_stopped(job_manager):
    job = job_manager.start_job("train", report_progress_then_sleep)
    wait_until(lambda: job.current_stage == JobStage("Outer", 5, "files", completed_count=3))
    assert job.notices == ["Sleeping."]
    with pytest.raises(NearshotError, match="already running"):
        job_manager.start_job("train", report_progress_then_sleep)
    job_manager.stop_job("train")
    wait_until(lambda: job.state == "stopped")

    # This process is stopped before it has installed its signal handler.
    starting_job = job_manager.start_job("train", report_progress_then_sleep)
    job_manager.stop_job("train")
    wait_until(lambda: starting_job.state == "stopped")
