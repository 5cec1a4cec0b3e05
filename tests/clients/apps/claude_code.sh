#!/bin/sh
# Claude Code in print mode. The tests set $PROXY, and put the pinned `claude` first on PATH.
export ANTHROPIC_BASE_URL="$PROXY"
export ANTHROPIC_CUSTOM_HEADERS="x-think-policy: retail"
export ENABLE_TOOL_SEARCH=true
exec claude --print "$@"
