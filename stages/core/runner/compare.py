"""`quantmill compare`. Its options are those of `dvc exp show`."""

import sys

from stages.core.reporting import comparison
from stages.core.runner import failures

if __name__ == "__main__":
    failures.run(lambda: comparison.main(sys.argv[1:]))
