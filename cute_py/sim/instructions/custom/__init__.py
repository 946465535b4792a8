"""Models of users' own instructions."""
