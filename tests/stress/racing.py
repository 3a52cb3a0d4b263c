"""Running functions against each other."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def meanwhile(*functions):
    """Each is called again and again, in a thread of its own. Their exceptions are raised."""
    stop = threading.Event()

    def repeat(function):
        function()
        while not stop.is_set():
            function()

    with ThreadPoolExecutor(len(functions)) as pool:
        running = [pool.submit(repeat, function) for function in functions]
        try:
            yield
        finally:
            stop.set()
        for each in running:
            each.result()


def race(*functions, seconds=0.3):
    with meanwhile(*functions):
        time.sleep(seconds)


def tolerating(function, kind, words):
    """The function, with None in place of an exception of this kind that says these words."""

    def call():
        try:
            return function()
        except kind as error:
            if words not in str(error):
                raise

    return call
