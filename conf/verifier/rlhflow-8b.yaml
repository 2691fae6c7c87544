# RLHFlow's PRM on Llama 3.1 8B. Its published weights have never been run here.
kind: prm
uri: RLHFlow/Llama3.1-8B-PRM-Deepseek-Data
format: rlhflow
