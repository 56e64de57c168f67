"""One engine on the ranks of a trainer's process group. Each rank generates by itself, and all give a command."""
