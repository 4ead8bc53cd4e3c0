"""`python tests/simulator COMMAND...` runs a command on the simulated GPU."""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

from simulator import build, variables

if len(sys.argv) < 2:
    sys.exit(__doc__)
try:
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | variables(build.library()))
except build.Unavailable as reason:
    sys.exit(str(reason))
