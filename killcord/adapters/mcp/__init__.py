"""A proxy in front of an MCP server. It judges `tools/call` and passes every other message through as it is."""
