hub: { id: HuggingFaceH4/MATH-500, test: test }
