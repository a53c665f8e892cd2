"""A command's output is written whole or reported as lost, whatever the caller's files do."""

import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from egressgate.netpolicy.sandbox.command import Output

DATA = bytes(range(256)) * 1024


class File:
    def __init__(self, write):
        self.write = write

    def flush(self):
        pass


def deliver(file, data=DATA, seconds=60):
    output = Output()
    output.write("standard output", file, data)
    return output.finish(seconds)


def test_short_writes_are_completed():
    taken = io.BytesIO()
    assert deliver(File(lambda data: taken.write(data[:1000]))) is None
    assert taken.getvalue() == DATA


def test_a_file_that_returns_no_count_has_taken_everything():
    taken = []
    assert (deliver(File(taken.append)), taken) == (None, [DATA])


@pytest.mark.parametrize("buffering", [0, -1])
def test_a_pipe_that_does_not_block_is_waited_for(buffering):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with ThreadPoolExecutor() as pool, os.fdopen(reader, "rb") as source:
        with os.fdopen(writer, "wb", buffering) as file:
            file.write(b"before")
            read = pool.submit(source.read)
            assert deliver(file) is None
        assert read.result() == b"before" + DATA


def test_two_streams_into_one_file_keep_their_order():
    output, file = Output(), io.BytesIO()
    for number in range(200):
        output.write("standard output" if number % 3 else "standard error", file, bytes([number]))
    assert (output.finish(60), file.getvalue()) == (None, bytes(range(200)))


def leave(_):
    raise SystemExit


@pytest.mark.parametrize(
    ("file", "said"),
    [
        (io.StringIO(), "binary file"),
        (File(lambda _: 1 / 0), "division by zero"),
        (File(lambda _: 0), "takes no more"),
        (File(leave), "SystemExit"),
    ],
)
def test_a_file_that_fails_is_a_loss_and_the_other_stream_goes_on(file, said):
    output, other = Output(), io.BytesIO()
    output.write("standard output", file, b"lost")
    output.write("standard error", other, b"kept")
    assert said in str(output.finish(60))
    assert other.getvalue() == b"kept"


def test_a_stalled_pipe_is_a_loss_and_its_file_can_still_be_closed():
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"), os.fdopen(writer, "wb") as file:
        assert "by the timeout" in str(deliver(file, seconds=0))


def test_a_stalled_file_holds_a_running_command_back_but_not_one_that_has_ended():
    asked, ended, resumed, taken = threading.Event(), threading.Event(), threading.Event(), io.BytesIO()
    output = Output(lambda: asked.set() or not ended.is_set())
    file = File(lambda data: resumed.wait() and taken.write(data))
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(lambda: [output.write("standard output", file, DATA) for _ in range(10)])
        assert asked.wait(60)
        assert not writing.done()
        ended.set()
        writing.result(60)
    resumed.set()
    assert (output.finish(60), taken.getvalue()) == (None, DATA * 10)


def test_the_backlog_is_bounded_even_if_the_engine_never_answers(cleanup):
    output, resumed = Output(), threading.Event()
    cleanup.callback(resumed.set)
    for _ in range(4):
        output.write("standard output", File(lambda _: resumed.wait()), bytes(2**25))
    assert "too far behind" in str(output.loss.result(0))
