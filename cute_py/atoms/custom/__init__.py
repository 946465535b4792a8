"""Instructions and atoms that users define."""
