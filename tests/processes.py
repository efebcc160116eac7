"""What a forked command runs, and its hardships. The imports are done once, before the fork."""

import ctypes
import errno
import os
import resource
import socket
import sys
import time
from pathlib import Path

import huggingface_hub.constants
import matplotlib.figure  # noqa: F401
import sklearn.datasets  # noqa: F401
import torch

import robustvit.evaluation.evaluate  # noqa: F401
from robustvit.cli import main
from robustvit.runs import outcomes


def run(arguments, environment, log, preparations):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    with Path(log).open("w") as stream:
        for standard in (sys.stdout, sys.stderr):
            os.dup2(stream.fileno(), standard.fileno())
    for prepare in preparations:
        prepare()
    main(arguments)


def frequent_shards():
    outcomes.SHARD_SECONDS = 0.02


def little_memory():
    """Half a gigabyte more than the libraries take."""
    taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (taken + (512 << 20),) * 2)


def no_network():
    def unreachable(*arguments, **options):
        raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))

    socket.getaddrinfo = socket.socket.connect = unreachable
    time.sleep = lambda seconds: None  # the hub client waits between its tries
    huggingface_hub.constants.HF_HUB_CACHE = "empty-cache"


def no_privileges():
    """Drop Linux's capabilities, with which root writes into a read-only folder."""
    version_3_of_this_process = (ctypes.c_uint32 * 2)(0x20080522, 0)
    assert ctypes.CDLL(None).capset(version_3_of_this_process, (ctypes.c_uint32 * 6)()) == 0


def ended(process, log="log"):
    """Its exit status and its output."""
    process.join(120)
    return process.exitcode, Path(log).read_text()
