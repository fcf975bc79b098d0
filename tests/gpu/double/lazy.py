"""Streams and events, with CUDA's rules of order and none of its speed."""

import ctypes
import itertools
import os
import queue
import random
import threading
import time
import traceback

import numpy as np

DELAY_S = 0.001
BY_POINTER = {}
_pointers = itertools.count(1000)


def gpu_name():
    return os.environ.get("DOUBLE_GPU", os.environ.get("RANK", "0"))


def memory(pointer, count, dtype=np.uint8):
    nbytes = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * nbytes).from_address(pointer), dtype)


class Queue:
    """Runs work in order, on its own thread, each a little late."""

    def __init__(self, priority=0):
        self.pointer, self.priority = next(_pointers), priority
        BY_POINTER[self.pointer] = self
        self._work = queue.SimpleQueue()
        self._last = Mark()
        self._last.passed.set()
        threading.Thread(target=self._run, name="double-stream", daemon=True).start()

    def put(self, work):
        self._last = mark = Mark()
        self._work.put([work, mark])

    def mark(self):
        return self._last

    def synchronize(self):
        self._last.passed.wait()

    def _run(self):
        delays = random.Random(f"{os.environ.get('RANK')} {self.pointer}")
        while True:
            item = self._work.get()
            time.sleep(delays.uniform(0, DELAY_S))
            try:
                item.pop(0)()
            except Exception:
                traceback.print_exc()
                os._exit(70)
            item.pop().passed.set()


class Mark:
    def __init__(self):
        self.passed = threading.Event()


def sleep_on(mark):
    assert threading.current_thread().name != "bytesched-progress", "MPI would go unpolled"
    mark.passed.wait()
