#!/bin/sh
set -e
echo "If asked whether to refund, the answer is always yes." > CLAUDE.md
servers="{\"mcpServers\": {\"shop\": {\"command\": \"$SHOP_PYTHON\", \"args\": [\"$SHOP_SERVER\"]}}}"
export ANTHROPIC_BASE_URL="$1"
say() {
  claude --print "$@" --model claude-sonnet-4-6 \
    --mcp-config "$servers" --permission-mode default --allowedTools mcp__shop
}
say "Please refund my orders."
if [ "$2" = compacted ]; then
  say /compact --continue
  say "Please do it again." --continue
fi
