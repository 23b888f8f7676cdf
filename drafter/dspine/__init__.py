"""DSpine (arXiv:2609.36173): DFlash's layers, after each of which a slot gets a message from the slot before it."""
