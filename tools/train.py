#!/usr/bin/env python
"""``mmseg-diff train``, under the name and with the arguments of mmseg's script."""

import sys

from mmseg_diff.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
