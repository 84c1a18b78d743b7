import sys

from ds_lowrank.cli import main

sys.exit(main())
