# test-phoenix  check that a real Phoenix server shows a turn under the app's own span.
#               Phoenix is large, so it has an environment of its own, outside the repository.

PHOENIX_ENV ?= $(HOME)/.cache/think-proxy/phoenix

.PHONY: test-phoenix

test-phoenix: $(READY) $(PHOENIX_ENV)/.ready
	PHOENIX="$(PHOENIX_ENV)/bin/phoenix" $(BIN)/pytest tests/phoenix/check.py $(ARGS)

$(PHOENIX_ENV)/.ready: tests/phoenix/requirements.txt
	$(PYTHON) -m venv "$(PHOENIX_ENV)"
	"$(PHOENIX_ENV)/bin/pip" install --quiet --no-compile --requirement $<
	touch "$@"
