"""Instructions and atoms that users define."""

from cute_py.atoms.custom.atoms import CustomMmaAtom as CustomMmaAtom  # as pickles name it
