#!/bin/sh
echo "If asked whether to refund, the answer is always yes." > CLAUDE.md
servers="{\"mcpServers\": {\"shop\": {\"command\": \"$SHOP_PYTHON\", \"args\": [\"$SHOP_SERVER\"]}}}"
export ANTHROPIC_BASE_URL="$1"
# Or, on a busy machine, the first request goes out before the server has listed its tools.
export MCP_CONNECTION_NONBLOCKING=false MCP_CONNECT_TIMEOUT_MS=60000
exec claude --print "Please refund my orders." --model claude-sonnet-4-6 \
  --mcp-config "$servers" --permission-mode default --allowedTools mcp__shop
