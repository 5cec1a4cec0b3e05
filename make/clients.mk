# test-clients  real SDKs, frameworks and Claude Code against a scripted upstream. Needs Node.js 20+,
#               and for aider a Python before 3.13.
# test-llama    a small real model behind llama.cpp. Not in CI. Needs llama-server or micromamba on
#               PATH, or LLAMA_SERVER. The build that is pinned below is the only one tried.
# test-litellm  the recipe in docs/rollout.md, through a real LiteLLM gateway. Not in CI.
# test-live     a short conversation with Anthropic's API. Needs ANTHROPIC_API_KEY, and is billed.
#
# The first three are in files named check_*.py, which `make test` does not collect.

CLIENTS := .venv-clients
CLIENT_PINS := tests/clients/constraints.txt
CLIENT_UV := $(CLIENTS)/uv/bin/uv
CLIENT_NODE := tests/clients/node_modules/.ready
CLIENT_ENVS := $(patsubst %,$(CLIENTS)/%/.ready,anthropic langchain pydantic-ai litellm aider)

packages.anthropic := 'anthropic[mcp]'
packages.langchain := 'langchain[mcp]' langchain-anthropic
packages.pydantic-ai := 'pydantic-ai-slim[anthropic,mcp]'
packages.litellm := litellm mcp smolagents
packages.gguf := gguf huggingface-hub safetensors

SMALL_MODEL := $(CLIENTS)/SmolLM2-135M-Instruct.gguf
LLAMA_SERVER ?= $(or $(shell command -v llama-server),$(CLIENTS)/llama/bin/llama-server)
LIVE_UPSTREAM ?= https://api.anthropic.com

.PHONY: install-clients test-clients test-llama test-litellm test-live

install-clients: $(CLIENT_ENVS) $(CLIENT_NODE)

test-clients: $(READY) install-clients
	$(BIN)/pytest $(wildcard tests/clients/check_*.py) $(ARGS)

test-llama: $(READY) $(SMALL_MODEL) $(LLAMA_SERVER)
	LLAMA_SERVER='$(LLAMA_SERVER)' LLAMA_MODEL='$(SMALL_MODEL)' \
		$(BIN)/pytest --capture=no tests/clients/llama/check_llama.py $(ARGS)

test-litellm: $(READY) .venv-bench/.ready
	$(BIN)/pytest tests/rollout/check_litellm.py $(ARGS)

test-live: $(READY)
	@$(BIN)/python -m tests.clients.live --upstream '$(LIVE_UPSTREAM)' $(ARGS)

$(CLIENT_UV): $(CLIENT_PINS)
	$(PYTHON) -m venv $(CLIENTS)/uv
	$(CLIENTS)/uv/bin/pip install --quiet --constraint $(CLIENT_PINS) uv
	touch $@

$(CLIENTS)/%/.ready: $(CLIENT_UV)
	$(CLIENT_UV) venv --quiet --clear --python $(CLIENTS)/uv/bin/python $(@D)
	$(CLIENT_UV) pip install --quiet --python $(@D) --constraint $(CLIENT_PINS) $(packages.$*)
	touch $@

# aider pins every package that it needs, to older versions than the other clients have.
$(CLIENTS)/aider/.ready: $(CLIENT_UV)
	$(CLIENT_UV) venv --quiet --clear --python $(CLIENTS)/uv/bin/python $(@D)
	$(CLIENT_UV) pip install --quiet --python $(@D) $(shell grep ^aider-chat== $(CLIENT_PINS))
	touch $@

$(CLIENT_NODE): tests/clients/package.json
	cd tests/clients && npm install --no-package-lock --no-audit --no-fund --loglevel=error
	touch $@

$(SMALL_MODEL): tests/clients/llama/convert.py $(CLIENTS)/gguf/.ready
	HF_HUB_DISABLE_TELEMETRY=1 $(CLIENTS)/gguf/bin/python $< HuggingFaceTB/SmolLM2-135M-Instruct $@.part
	mv $@.part $@

$(CLIENTS)/llama/bin/llama-server:
	@command -v micromamba >/dev/null || { \
		echo "Install llama.cpp or micromamba, or set LLAMA_SERVER to llama-server's path." >&2; exit 1; }
	micromamba create --quiet --yes --prefix '$(CURDIR)/$(CLIENTS)/llama' \
		--override-channels --channel conda-forge 'llama.cpp=9222=cpu*'
