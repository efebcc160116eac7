import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import processes
import pytest
import timm
import torch
from huggingface_hub import snapshot_download
from toys import hard_model, held_out_digits

import robustvit
from robustvit.attacks.fast import Fast
from robustvit.cli import main
from robustvit.evaluation.probe.gradient_check import GradientCheck

TESTS = Path(__file__).parent


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROBUSTVIT_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}{os.pathsep}{TESTS.parent}", prepend=os.pathsep)


@pytest.fixture(autouse=True)
def gpu_only_if_marked(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def plots_only_if_marked(request, monkeypatch):
    """Drawing them would take longer than most tests' own work."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("robustvit.reporting.formats.write_plots", lambda *arguments: {})


@pytest.fixture
def undiagnosed(monkeypatch):
    """As if a defence had slipped past the test of its gradient."""
    monkeypatch.setattr(
        "robustvit.evaluation.inference.gradients.check_gradient",
        lambda *arguments: GradientCheck(),
    )


@pytest.fixture
def few_queries(monkeypatch):
    """`fast` stops at 200 queries, for tests in which its gradients have to do the work."""
    check = Fast.__post_init__

    def shorten(self):
        object.__setattr__(self, "queries", min(self.queries, 200))
        check(self)

    monkeypatch.setattr(Fast, "__post_init__", shorten)


@pytest.fixture
def threads():
    """Sets torch's number of threads, for this test only."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def shared_data():
    if "ROBUSTVIT_TEST_DATA" not in os.environ:
        pytest.skip("set ROBUSTVIT_TEST_DATA to the folder of real images")
    return Path(os.environ["ROBUSTVIT_TEST_DATA"])


@pytest.fixture(scope="session")
def hub_resnet():
    """The name of a real transformers model, once it is downloaded."""
    try:
        snapshot_download("microsoft/resnet-50", allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    return "microsoft/resnet-50"


@pytest.fixture(scope="session")
def digits_checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "ckpt.pt"
    robustvit.train(
        jigsaw=True, steps=350, learning_rate=6e-3, embed_dim=32, depth=2, out=path, device="cpu"
    )
    return path


@pytest.fixture
def command(capsys):
    """Runs the command line in this process, and returns its status and its two streams."""
    log = logging.getLogger("robustvit")
    on_sigterm = signal.getsignal(signal.SIGTERM)

    def run(line, *more):
        capsys.readouterr()
        try:
            main([*line.split(), *map(str, more)])
            status = 0
        except SystemExit as exit:
            status = exit.code
        finally:
            log.handlers, log.propagate = [], True
            signal.signal(signal.SIGTERM, on_sigterm)
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def launch():
    """Starts `python -m robustvit` as real processes, alone or under torchrun."""
    started = []

    def start(line, ranks=1, **variables):
        torchrun = f"-m torch.distributed.run --standalone --nproc-per-node {ranks}".split()
        arguments = [sys.executable, *(torchrun if ranks > 1 else []), "-m", "robustvit"]
        environment = (
            os.environ
            | {
                "OMP_NUM_THREADS": "1",
            }
            | variables
        )
        process = subprocess.Popen(
            arguments + line.split(),
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.terminate()
        process.communicate()


@pytest.fixture(scope="session")
def deit():
    return timm.create_model("deit_tiny_patch16_224").eval()


@pytest.fixture
def no_downloads(monkeypatch):
    """timm's real architectures, with seeded weights in place of the hub's."""
    asked, create = [], timm.create_model

    def build(name, pretrained=False, **options):
        asked.extend([name] * pretrained)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return create(name, **options)

    monkeypatch.setattr(timm, "create_model", build)
    return asked


@pytest.fixture
def fork():
    """Runs the command line in a process that has its imports done. Its output goes to `log`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["processes"])
    started = []

    def start(line, *preparations, log="log", **variables):
        environment = os.environ | variables
        arguments = (line.split(), environment, log, preparations)
        started.append(context.Process(target=processes.run, args=arguments))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


@pytest.fixture
def problem():
    torch.manual_seed(0)
    return hard_model(), *held_out_digits()
