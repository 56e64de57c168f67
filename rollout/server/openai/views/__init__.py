"""OpenAI's Responses API and Anthropic's Messages API, as views of the chat route. docs/agent-apis.md is the manual."""
