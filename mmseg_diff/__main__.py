from mmseg_diff.cli import main

main()
