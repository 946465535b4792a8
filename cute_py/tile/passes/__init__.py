"""The passes between a traced tile kernel and its lowering, which `compiler` puts in order."""
