"""Jobs for test_process.py and test_file_view.py. A job's process imports them by this module's name."""

import os
import time


def execute(code, **names):
    exec(code, names)
    return names.get("result")


def execute_with(code, call):
    return execute(code, call=call)


def wait_for_ctrl_c(started):
    try:
        started(os.getpid())
        time.sleep(100)
    except KeyboardInterrupt:
        time.sleep(0.1)
        started("tidied")
        raise
