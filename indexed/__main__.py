import sys

from indexed.cli.main import main

sys.exit(main())
