"""How far a correct kernel may stray from its reference."""
