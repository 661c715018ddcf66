#!/usr/bin/env python3
"""The wheel's `gemm8` command. The program lies beside its library, and finding it imports nothing."""

import os
import signal
import sys
from importlib.util import find_spec

package = find_spec("gemm8")
if package is None or package.origin is None:
    sys.exit(f"gemm8: {sys.executable} cannot find the gemm8 package: install it again")
signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
os.execv(os.path.join(os.path.dirname(package.origin), "gemm8"), ["gemm8", *sys.argv[1:]])
