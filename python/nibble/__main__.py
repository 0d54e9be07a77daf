"""The `nibble` command of an installed package: it becomes the program that the package holds."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.environ.setdefault("NIBBLE_PYTHON", sys.executable)
    os.execv(Path(__file__).with_name("bin") / "nibble", ["nibble", *sys.argv[1:]])


if __name__ == "__main__":
    main()
