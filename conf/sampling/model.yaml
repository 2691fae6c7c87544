# What the model's generation_config.json recommends. A setting that it lacks keeps its default.
temperature: model
top_k: model
top_p: model
