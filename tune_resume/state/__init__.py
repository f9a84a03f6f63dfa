"""Live objects to a graph of values and arrays, and back."""
