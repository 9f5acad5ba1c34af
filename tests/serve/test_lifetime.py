import subprocess
import sys


def test_a_process_whose_engine_cannot_be_closed_exits_all_the_same():
    program = "import threading; from serve import lifetime; lifetime.CLOSING_SECONDS = 0.1\n"
    program += "lifetime.close_or_exit(threading.Event().wait)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "the engine did not stop" in done.stderr
