"""Instructions and atoms that users define."""

# mypy: implicit-reexport
from cute_py.atoms.custom.atoms import CustomMmaAtom  # as pickles name it
