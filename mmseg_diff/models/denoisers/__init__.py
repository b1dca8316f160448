"""The networks that the recursion calls at each stage."""
