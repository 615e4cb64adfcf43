"""Speaker and language identification on random chunks."""
