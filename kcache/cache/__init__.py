"""Look up, lock, compile and publish; and say why a lookup missed."""
