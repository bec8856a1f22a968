"""`quantmill compare`. Its options are those of `dvc exp show`."""

import sys

from stages.core.pipeline import failures
from stages.core.report import comparison

if __name__ == "__main__":
    failures.run(lambda: comparison.main(sys.argv[1:]))
