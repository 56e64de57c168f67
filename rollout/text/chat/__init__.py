"""From chats and tools as users have them to what one chat template needs. docs/messages.md is the manual.

`messages` and `tools` only read, and the client imports them too. `fitting` finds out what a template needs.
"""
