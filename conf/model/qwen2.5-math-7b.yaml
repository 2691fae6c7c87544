name: Qwen/Qwen2.5-Math-7B-Instruct
