"""Gives each edge value to a real command, in a fork of a process that has already trained its task once."""

import contextlib
import gc
import math
import os
import resource
import runpy
import sys
import tempfile
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from tests.commands import _run_rank
from tests.contract.numeric_keys import HUGE, WRONG_TYPES
from tests.runs import checkpoint, column, during_step, result

STEPS = 2
BEYOND_64_BITS = str(10**30)
MOST_SECONDS = 2
MOST_BYTES = 10**9
#: Where a miss is cut short, so that it cannot take the machine down.
CEILINGS = {resource.RLIMIT_CPU: 30, resource.RLIMIT_AS: 4 * 10**9}
QUIET = ("trainer.accelerator=cpu", "precision=32", "logger=none")
LENGTH_KEYS = ("trainer.max_steps", "trainer.max_epochs", "trainer.fast_dev_run")


@dataclass(frozen=True)
class Outcome:
    verdict: str  # refused, valid or wrong
    detail: str
    seconds: float  # of CPU time
    bytes: int  # by which the resident memory grew


def serve(connection, task, folder):
    """Answer each `Case` of `task` that arrives with its `Outcome`."""
    folder = Path(folder)
    to_predict = _inputs(task, folder / "inputs")
    conditions = _inputs("sr", folder / "conditions")
    warm = folder / "warm"
    for command, arguments in (_training(task, warm), _predicting(warm, warm / "out", to_predict)):
        _run_rank(command, arguments, dict(os.environ), folder, folder / "warm.txt", None)
    gc.freeze()  # or each fork would copy every page in order to collect
    # On a slow processor, even a correct refusal can take over 2 s. It must still cost less than a run.
    _, valid = _fork(*_training(task, folder / "timed"), folder)
    most_seconds = max(MOST_SECONDS, valid.seconds)

    def attempt(case):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            inputs = conditions if "task.condition=image" in case.options else to_predict
            return _try(case, Path(scratch), warm, inputs, most_seconds)

    while True:
        outcome = attempt(case := connection.recv())
        if case.edge == HUGE and outcome.verdict == "valid":  # then there may be no upper bound at all
            beyond = attempt(replace(case, override=case.override.replace(HUGE, BEYOND_64_BITS)))
            if beyond.verdict == "wrong":
                outcome = replace(beyond, detail=f"with {BEYOND_64_BITS}: {beyond.detail}")
        connection.send(outcome)


def _inputs(task, folder):
    folder.mkdir()
    return runpy.run_path(str(Path(__file__).with_name("inputs") / f"{task}.py"))["arguments"](folder)


def _training(task, run):
    steps = [f"trainer.max_steps={STEPS}", "trainer.log_every_n_steps=1"]
    return "train", [f"task={task}", "preset=tiny", *QUIET, *steps, f"run_dir={run}"]


def _predicting(run, output, to_predict):
    return "predict", [f"weights={run / 'checkpoints/last.ckpt'}", *QUIET, *to_predict, f"output={output}"]


def _try(case, scratch, warm, to_predict, most_seconds):
    run = scratch / "run"
    if case.command == "predict":
        _, arguments = _predicting(warm, scratch / "out", to_predict)
    else:
        _, arguments = _training(case.task, run)
    arguments += [*case.options, case.override]
    # A run may be as long as the user likes, so it is ended from within.
    patch = during_step(STEPS, "task.trainer.should_stop = True") if case.key in LENGTH_KEYS else None
    status, outcome = _fork(case.command, arguments, scratch, patch)
    if status:
        return _judge_refusal(case, status, outcome, most_seconds)
    faults = list(_faults_of(case, run)) if case.command == "train" else []
    if case.key.startswith(("task.", "data.")):
        status, predicted = _fork(*_predicting(run, scratch / "out", to_predict), scratch)
        faults += [f"predict then fails: {predicted.detail}"] if status else []
    return replace(outcome, verdict="wrong" if faults else "valid", detail="; ".join(faults))


def _fork(command, arguments, folder, patch=None):
    log = folder / f"{command}.txt"
    before = psutil.Process().memory_info()
    if not (child := os.fork()):
        status = 1
        try:
            for kind, most in CEILINGS.items():
                resource.setrlimit(kind, (most + before.vms * (kind == resource.RLIMIT_AS),) * 2)
            with contextlib.suppress(SystemExit):
                _run_rank(command, arguments, dict(os.environ), folder, log, patch)
                status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
    _, status, usage = os.wait4(child, 0)
    growth = usage.ru_maxrss * 1024 - (before.rss - before.shared)  # a fork starts without the files' pages
    outcome = Outcome("", log.read_text(errors="replace"), usage.ru_utime + usage.ru_stime, growth)
    return os.waitstatus_to_exitcode(status), outcome


def _judge_refusal(case, status, outcome, most_seconds):
    message = outcome.detail.rpartition("Error: ")[2]  # what comes before is the start-up report
    faults = {
        f"exit status {status}": status != 1,
        "a traceback": "Traceback" in outcome.detail,
        "out of memory": "Out of memory" in message,
        "the key is not named": not any(name in message for name in case.names),
        f"{outcome.seconds:.1f} s": outcome.seconds > most_seconds,
        f"{outcome.bytes / 1e9:.1f} GB": outcome.bytes > MOST_BYTES,
    }
    found = [fault for fault, applies in faults.items() if applies]
    return replace(
        outcome, verdict="wrong" if found else "refused", detail="; ".join([*found, message[-300:]])
    )


def _faults_of(case, run):
    """What keeps a run that ended well from counting as truly valid."""
    ended = result(run)
    asks_for_no_step = case.override in ("++trainer.max_steps=0", "++trainer.max_epochs=0")
    if ended["status"] != "finished" or not (ended["step"] or asks_for_no_step):
        yield f"{ended['status']} at step {ended['step']}"
    scores = [ended["metrics"].get(name) for name in ("loss", ended["monitor"]["metric"])]
    logged = [value for key in ("train/loss", "train/grad_norm") for value in column(run, key).values()]
    if not (logged or asks_for_no_step) or None in scores or not all(map(math.isfinite, scores + logged)):
        yield f"scores {scores}, losses and gradients {logged}"
    if not all(tensor.isfinite().all() for tensor in checkpoint(run)["state_dict"].values()):
        yield "weights that are not finite"
    if case.edge in ("nan", *WRONG_TYPES):
        yield f"{case.edge} passed for a number"


@contextlib.contextmanager
def runner(context, task, folder):
    """Yield a function from a `Case` of `task` to its `Outcome`."""
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, task, folder))
    process.start()
    theirs.close()

    def run(case):
        ours.send(case)
        return ours.recv()

    try:
        yield run
    finally:
        process.kill()
        process.join()
