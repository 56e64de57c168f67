"""How model families write reasoning and tool calls: reading them from a reply, and grammars that enforce them."""
