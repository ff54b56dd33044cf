import sys

from torchdag.cli import main

sys.exit(main())
