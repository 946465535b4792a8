"""A model of each instruction family, in a file named like its definition in `atoms`."""
