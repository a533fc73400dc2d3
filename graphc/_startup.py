"""Ctrl-C in the `graphc` command, from its first import on.

Both the script and `python -m graphc` import the whole package before any code of the command runs. So the package
imports this module first, and it does nothing in any other program.
"""

import os
import signal
import sys

INTERRUPTED = 128 + signal.SIGINT  # the exit status


def _is_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module, whose name precedes the arguments
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "graphc"
    return bool(sys.argv) and os.path.basename(sys.argv[0]) in ("graphc", "graphc.exe")


# Imports and the compiler's callbacks print a KeyboardInterrupt, swallow it or turn it into another error, so exit
# at once instead. Code with something to save or to clean up installs its own handler: see `interruption`.
if _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
