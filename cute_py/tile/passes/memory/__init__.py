"""How tiles come from global memory ahead of their use, and how results leave."""
