import sys

from logitkit.cli import main

sys.exit(main())
