"""From live objects to files: `walk` lists them, and `capture` writes them."""
