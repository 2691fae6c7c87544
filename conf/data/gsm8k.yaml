hub: { id: openai/gsm8k, subset: main, test: test, train: train }
