#!/bin/sh
# aider, with its prompts on stdin. The tests set $PROXY and $CHAT, and put `aider` first on PATH.
cat > .aider.model.settings.yml <<END
- name: aider/extra_params
  extra_params:
    api_base: $PROXY
    extra_headers: {x-think-conversation: $CHAT}
    user: ann
END
exec aider --model anthropic/claude-sonnet-4-6 "$@"
