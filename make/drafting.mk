# test-llama-policies  `policies draft` and a held call, with SmolLM2-1.7B-Instruct behind llama.cpp.
#                      Needs what test-llama does, and 9 GB of disk. It prints what the model did.

LARGER_MODEL := $(CLIENTS)/SmolLM2-1.7B-Instruct-Q8_0.gguf
LLAMA_QUANTIZE ?= $(dir $(LLAMA_SERVER))llama-quantize

.PHONY: test-llama-policies

test-llama-policies: $(READY) $(LARGER_MODEL) $(LLAMA_SERVER)
	LLAMA_SERVER='$(LLAMA_SERVER)' LLAMA_MODEL='$(LARGER_MODEL)' \
		$(BIN)/pytest --capture=no tests/clients/llama/check_policies.py $(ARGS)

$(LARGER_MODEL): | $(CLIENTS)/gguf/.ready $(LLAMA_SERVER)
	HF_HUB_DISABLE_TELEMETRY=1 $(CLIENTS)/gguf/bin/python tests/clients/llama/convert.py \
		HuggingFaceTB/SmolLM2-1.7B-Instruct $@.f16
	'$(LLAMA_QUANTIZE)' $@.f16 $@.part Q8_0
	rm $@.f16
	mv $@.part $@
