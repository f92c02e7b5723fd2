"""The watchdog's own watchdog, a process: a runaway regex holds the GIL, so that no Python runs.

Each line of its input is the seconds within which the next will come.
"""

import os
import select
import signal
import sys
import time
from pathlib import Path

STUCK = "Error: Timeout. The task is stuck in C code, such as a regex, at the line above."

if __name__ == "__main__":
    pid, seconds_left = int(sys.argv[1]), float("inf")
    while seconds_left > 0:
        if select.select([0], [], [], 1)[0]:
            lines = os.read(0, 2**16).split()
            if not lines:  # the run has ended
                sys.exit()
            seconds_left = float(lines[-1])
        elif os.getppid() != pid:  # it has ended, and a process that it forked holds the pipe
            sys.exit()
        elif "(stopped)" not in Path(f"/proc/{pid}/status").read_text():
            seconds_left -= 1
    os.kill(pid, signal.SIGUSR2)  # which prints where each thread is
    time.sleep(1)
    print(STUCK, "--resume continues from the newest checkpoint.", file=sys.stderr, flush=True)
    os.kill(pid, signal.SIGKILL)
