import sys

from support.needs import ROOT

sys.path.append(str(ROOT / "benchmarks"))
