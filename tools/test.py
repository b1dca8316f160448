#!/usr/bin/env python
"""``mmseg-diff test``, under the name and with the arguments of mmseg's script."""

import sys

from mmseg_diff.cli import main

if __name__ == "__main__":
    main(["test", *sys.argv[1:]])
