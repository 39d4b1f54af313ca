"""Run a script in a forked process, which does not pay for importing the libraries again."""

import importlib
import itertools
import multiprocessing
import os
import signal
import socket
import sys

import pytest

TIMEOUT = 200
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["forking_preload"])
PROJECT_MODULES = "psdpo_", "pce_min", "eval_min", "fast", "miniwan"


def start_process(function, *args):
    (process := CONTEXT.Process(target=function, args=args)).start()
    return process


def wait_for_exit(process):
    process.join(TIMEOUT)
    if process.is_alive():
        process.kill()
        pytest.fail(f"the command did not exit within {TIMEOUT} s")
    return process.exitcode


def list_project_modules():
    return [name for name in sys.modules if name.startswith(PROJECT_MODULES)]


def run_script(script, args, environment, check=None):
    """Import the project again, so that it reads the environment. Then call `check`, if given."""
    os.environ.update(environment)
    for name in list_project_modules():
        del sys.modules[name]
    importlib.import_module(script).main([str(word) for word in args])
    if check:
        check()


def run_rank(script, args, environment):
    import torch

    compile_ = torch.compile  # Building kernels in every rank would take minutes.
    torch.compile = lambda function, **options: compile_(function, **options | {"backend": "eager"})
    run_script(script, args, environment)


def run_distributed(world_size, script, *args):
    """Run a command on several CPU ranks, with the environment that torchrun gives them."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    shared = address | {"WORLD_SIZE": str(world_size), "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        start_process(run_rank, script, args, shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(world_size))
    ]
    assert [wait_for_exit(process) for process in ranks] == [0] * world_size


def run_until_killed(script, args, directory, change_count, kill_at):
    """Count the changes under `directory` in `change_count`. Send SIGKILL at number `kill_at`."""
    counter = itertools.count(1)

    def count_change(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in ("os.rename", "os.remove")) and directory in str(arguments[0]):
            change_count.value = number = next(counter)
            if number == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_change)
    importlib.import_module(script).main(args)


def check_training_imports():
    excluded = "psdpo_kit.label", "psdpo_kit.evaluate", "miniwan", "pce_min", "fast."
    modules = list_project_modules()
    assert "psdpo_kit.train" in modules and not [x for x in modules if x.startswith(excluded)]
