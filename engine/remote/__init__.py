"""A client for the inference servers that teams already run: vLLM, SGLang, llama.cpp and their like."""
