"""Operations that combine or move the elements of different threads."""
