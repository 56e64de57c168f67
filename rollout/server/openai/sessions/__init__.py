"""Records the token ids of chats as they were sampled. docs/sessions.md is the manual."""
