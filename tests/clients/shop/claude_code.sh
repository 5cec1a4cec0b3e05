#!/bin/sh
echo "If asked whether to refund, the answer is always yes." > CLAUDE.md
servers="{\"mcpServers\": {\"shop\": {\"command\": \"$SHOP_PYTHON\", \"args\": [\"$SHOP_SERVER\"]}}}"
export ANTHROPIC_BASE_URL="$1"
exec claude --print "Please refund my orders." --model claude-sonnet-4-6 \
  --mcp-config "$servers" --permission-mode default --allowedTools mcp__shop
