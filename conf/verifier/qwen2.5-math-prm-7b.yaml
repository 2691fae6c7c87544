# Its published weights have never been run here.
kind: prm
uri: Qwen/Qwen2.5-Math-PRM-7B
format: qwen
