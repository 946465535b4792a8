"""How tiles lie in registers and in shared memory, and what moving them costs."""
