"""The first code to run inside a sandbox: it sets the scene, then becomes the program.

It is passed as text to a bare interpreter, so it imports nothing of ours. It shares a process with
the program, so nothing it says after READY is trusted: it reports a value and never a verdict.
"""

import _thread
import builtins
import contextlib
import marshal
import os
import site
import sys
import types

PROGRAM_FILE = "solution.py"
STDIN_FILE = ".stdin"
JOB_FILE = ".job"
READY = b"the runner is ready\n"

# Contest sites import these for a solution, and their starter code relies on it (`List[int]`).
STAR_MODULES = "collections itertools functools math heapq bisect operator"
MODULES = f"{STAR_MODULES} sys re string random typing copy json datetime statistics"
NAMES_FROM = {
    "typing": "Any Callable Deque Dict DefaultDict Iterable List Optional Sequence Set Tuple Union",
    "string": "ascii_letters ascii_lowercase ascii_uppercase digits punctuation",
    "copy": "deepcopy",
    "sortedcontainers": "SortedDict SortedList SortedSet",
}


def main() -> None:
    with open(PROGRAM_FILE, encoding="utf-8") as file:
        source = file.read()
    with open(JOB_FILE, "rb") as job_file:
        helpers, call, serves, tests = marshal.load(job_file)
    _set_the_scene()

    nowhere = os.open(os.devnull, os.O_RDWR)
    os.write(2, READY)
    os.dup2(nowhere, 2)
    if not (call or serves or tests):
        _execute(source, helpers, "__main__")
        return

    import callee  # here, since stdin problems need not pay for it
    import plain_data

    names = _execute(source, helpers, "solution")
    if serves:
        callee.serve(names)
    elif tests:
        vars(builtins)["_find"] = lambda name: callee.find(names, name)
        _execute(tests[0], tests[1], "__main__")
    else:
        function, arguments = call
        callee.outgoing.write(plain_data.dumps(callee.find(names, function)(*arguments)))
        callee.outgoing.flush()
    os._exit(0)  # without waiting for the program's threads


def _set_the_scene() -> None:
    sys.path += [os.getcwd(), *sys.argv[1:]]
    sys.argv = [PROGRAM_FILE]
    os.environ.clear()
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        os.putenv(name, "1")  # numpy would start a thread for each core

    site.setquit()  # exit() and quit()
    sys.setrecursionlimit(10**6 + 1000)
    sys.set_int_max_str_digits(0)
    sys.excepthook = lambda *_: None  # nobody reads the traceback, and a deep one is slow
    _thread.stack_size(16 * 2**20)  # the default follows the main thread's large limit


def _execute(source: str, helpers: tuple[str, ...], name: str) -> dict:
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = os.path.abspath(PROGRAM_FILE)
    _provide(" ".join([source, *helpers]))
    for helper in helpers:
        with contextlib.suppress(Exception):  # a broken one fails only the programs that use it
            exec(helper, vars(module))
    exec(compile(source, module.__file__, "exec"), vars(module))
    return vars(module)


def _provide(text: str) -> None:
    """Import the usual names that the program mentions. All of them would double a test's cost."""
    characters = [c if c.isalnum() or c == "_" else " " for c in text]
    names = set("".join(characters).split())
    # As builtins they shadow nothing (math.pow), and cannot pass for the function under test.
    provided = vars(builtins)
    for module in map(__import__, STAR_MODULES.split()):
        for name in names.intersection(getattr(module, "__all__", dir(module))):
            provided.setdefault(name, getattr(module, name))
    for name in names.intersection(MODULES.split()):
        provided.setdefault(name, __import__(name))
    for origin, offered in NAMES_FROM.items():
        for name in names.intersection(offered.split()):
            provided.setdefault(name, getattr(__import__(origin), name))


if __name__ == "__main__":
    main()
