import sys

from triton_letterbox.cli import main

sys.exit(main())
