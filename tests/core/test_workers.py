"""Loader workers outlive a signal to the whole process group, so that the run can save."""

import os
import signal
import sys

import pytest

from taskzoo.core.data.workers import WorkerLoader, start_worker


def signalled_while_starting(worker):
    os.kill(os.getpid(), signal.SIGTERM)
    start_worker(worker)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and needs sigwaitinfo")
def test_a_signal_that_comes_before_a_worker_is_ready_does_not_kill_it():
    loader = WorkerLoader(
        [1, 2], num_workers=1, worker_init_fn=signalled_while_starting, multiprocessing_context="fork"
    )
    assert [int(batch) for batch in loader] == [1, 2]
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
