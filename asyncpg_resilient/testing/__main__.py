"""Install one major version of PostgreSQL from conda-forge, and print its bin directory."""

import argparse

from ._binaries import install_package

parser = argparse.ArgumentParser(prog="python -m asyncpg_resilient.testing", description=__doc__)
parser.add_argument("major", type=int, help="for example 18")
try:
    print(install_package("postgresql", parser.parse_args().major))
except RuntimeError as error:
    parser.exit(1, f"{error}\n")
