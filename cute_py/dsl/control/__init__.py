"""What rewritten `if`, `for`, `while`, `assert` and `return` call while they are traced."""
