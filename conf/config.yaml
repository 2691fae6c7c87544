# The twenty settings that people change, as they are written on the command line. All the others follow below.
#
#   model=smollm2-1.7b                  a preset in conf/model
#   model.name=Qwen/Qwen3-1.7B          or any Hugging Face id or folder
#   model.quantize=int8                 8-bit weights, for speed on a CPU
#   model.devices=cuda:1                where it runs
#   model.url=http://localhost:8080/v1  a server that runs the model in our place
#   data.path=problems.csv              your problems
#   data.limit=100                      how many of them to use
#   task=code                           math, choice, label, text, code or calls, if it is detected wrongly
#   prompt=thinking                     a preset in conf/prompt
#   prompt.system='Be brief.'           the system prompt
#   prompt.max_tokens=1024              the longest solution
#   search=beam                         an algorithm in conf/search
#   budget=2048                         the most tokens to sample for one problem
#   sampling.temperature=1.0            how much the samples vary
#   verifier=head                       what scores the steps: a preset in conf/verifier
#   verifier.uri=models:/mine@champion  a verifier that you trained
#   seed=1                              another sample of the same search
#   replicas=2                          processes that each hold a generator
#   output=runs/first                   the run's folder. Repeat it to resume
#   serve.port=8001                     the gateway's port

defaults:
  - _self_
  - model: olmo-2-1b
  - prompt: auto
  - data: builtin
  - search: adaptive
  - task: null
  - sampling: null
  - verifier: confidence
  - cascade: null
  - cluster: local
  - pipeline: default
  - schedule: default
  - recipe: null

budget: null # the most tokens that the generator may sample for one problem. null: twice prompt.max_tokens, and at least 384
seed: 0
vote: weighted # majority, best or weighted
aggregation: null # of a path's step scores: last, min, product or mean. null: the verifier's own
concurrency: null # problems searched at once, by each replica. null: 64 on a CPU, 256 on a GPU
reuse: true # in a sweep, take steps that another of its runs has sampled. Such problems give no latency
tensor_parallel: 1 # ranks that each of the generator's layers is sharded over
pipeline_parallel: 1 # stages that its layers are divided among, each of tensor_parallel ranks
replicas: null # processes that each hold a generator. null: 1, but on Ray as many as fit for evaluation and labelling
url: null # of a gateway for `evaluate` to search through, with its model, prompt and verifier

output: null # null: a new folder under BRANCHWISE_HOME. An unfinished one is resumed
experiment: null # null: branchwise-COMMAND
run_name: null # null: a name that says what ran
tags: {}
decided: null # a run stores here how its task and prompt were chosen

model:
  name: ??? # a Hugging Face id or a folder
  dtype: auto # bfloat16 on a GPU. A CPU sums in float32, and multiplies a bf16 checkpoint in bf16 where it can
  devices: auto # cpu, cuda or cuda:N
  context: null # null: the model's own
  batch_tokens: null # the most rows in one forward pass. null: 384 on a CPU, 2048 on a GPU
  quantize: null # int8: round the weights as they load, for speed on a CPU
  cuda_graphs: true # on a GPU, replay each pass as a CUDA graph
  fair: false # searches take turns, so that a long one cannot hold up the others. Always true behind a gateway
  speculate: null # speculative decoding: true, false, or the most tokens to draft at a time. null: true on a CPU
  url: null # http://HOST:PORT/v1 of a server that runs the model. Its key goes in BRANCHWISE_MODEL_API_KEY
  api: null # null: completions. chat: for a server with only a chat API, which writes whole solutions and needs no tokenizer
  served_name: null # the server's name for the model. null: model.name
  max_requests: 32 # to the server at once, from each replica
  retry_seconds: 120 # that a failing request is tried for, before the run stops

kv:
  pages: null # null: what fits in memory_gb
  memory_gb: null # null: 4 on a CPU, most of a GPU's free memory, or half when serving
  page_size: 16
  dtype: auto # the model's; float16 for int8, or a bf16 checkpoint at dtype=auto. A CPU takes float32 or float16; any device fp8
  host_gb: null # of host memory on each rank, for evicted pages. null: they are computed again
  bus: null # redis://HOST:PORT of a Valkey or Redis server, through which processes share pages

cluster: # where workers run
  kind: ???
  address: null # HOST:PORT of Ray's head. null: a Ray of its own, on this machine
  threads: null # cores for each worker. null: an equal share of this machine's, and 1 on Ray
  wait_seconds: 60 # for Ray to have room for a worker

prompt: # the rest is in its presets. With prompt=auto, all of it follows from the verifier or the task
  instruction: null # follows each question. null: for task=label, the list of labels
  cue: null # have a solution that states no answer go on with "The answer is". null: unless the answers are long texts
  thinking: false # ask the chat template for a thought
  thinking_budget: null # tokens, after which the thought is closed and the model answers. null: no limit of its own
  min_thinking: 0 # tokens, before which a thought that would close gets "Wait" and goes on
  thought_step_tokens: 0 # inside a thought, a separator ends a step only after this many tokens
  template_args: null # for the chat template, as in {today: 2026-01-31}
  stop: [] # a reply ends before the first of these strings
  ignore_eos: false # only a stop string or max_tokens ends a solution
  json_schema: null # that every reply is made to follow: JSON, or a file of it

sampling: # `model` for any of them, or sampling=model for all: as the model's generation_config.json recommends
  temperature: 0.7
  top_k: 40
  top_p: 1.0

data:
  path: null # JSONL, JSON, CSV, TSV, Parquet or .xlsx, gzipped or not
  train_path: null # null: training problems are a share of `path`
  answers_path: null # a second file with the answers of `path`, by id
  hub: { id: null, subset: null, test: test, train: null } # a data set, its configuration and the names of its splits
  columns: { question: null, answer: null, id: null } # null: the usual names. The question may be a list
  template: null # builds the question from columns, as in "{Story} Now: {Task}"
  header: null # the names of the columns of a table that has no header line
  encoding: null # of a text file, such as utf-8 or cp1250. null: detected
  sheet: null # of a workbook. null: the only one that holds problems
  answer_lists: null # any: each item of a list is a right answer. whole: the list is the answer. null: as the column shows
  decimal_mark: null # point or comma, in gold answers. null: as the column shows
  options_by: null # how gold answers name options: text, from_0 or from_1. null: as the column shows
  split: null # train, test or all. null: what the command needs
  test_fraction: 0.25
  limit: null # the first so many
  shuffle: false # the problems before `limit` takes some, for a file that is sorted. Always true in tune
  seed: 0 # of the built-in problems, and of problems and options that are shuffled
  hard_share: null # of the built-in problems, that take four or five operations and not two or three. null: 0.75

task:
  _target_: null # your own: FILE_STEM.CLASS of a Task. null: the verifier's, or what the problems show

grader:
  _target_: null # your own: FILE_STEM.NAME of a function (problem, response) -> bool. null: the task grades

verifier:
  kind: ???
  uri: null # builtin, a folder, a Hugging Face id or models:/NAME@ALIAS. null: the champion, or for a judge the generator
  _target_: null # your own: FILE_STEM.CLASS of a Verifier
  times: [] # further verifiers, whose scores multiply this one's: kinds, classes or whole sections
  criteria: null # completes a judge's question, "Is the response ...?" null: correct
  url: null # of a server that runs the judge named by uri. Its key goes in BRANCHWISE_VERIFIER_API_KEY
  api: null
  served_name: null
  format: null # of a public model: trl, qwen, math_shepherd, rlhflow or skywork
  step_separator: null
  context: null
  dtype: auto
  devices: auto
  kv: { pages: null, memory_gb: null, page_size: 16, dtype: auto, host_gb: null, bus: null }
  quantize: null
  batch_tokens: null
  cuda_graphs: true
  workers: null # processes of its own, for a separate model. null: 1 behind a gateway, else 0
  socket: null # of `branchwise host-verifiers`, which then starts those workers

cascade:
  stages: {} # by name, from cheap to dear. Each has `overrides`, and all but the last a `threshold` for a final answer
  max_loss: 0.01 # of the last stage's accuracy, when `evaluate` chooses a threshold

choose: # tune and a sweep name the most accurate way to answer within these limits
  max_gflop: null # a problem
  max_latency: null # p90, in seconds, at `concurrency`. It turns `reuse` off
  max_tokens: null # sampled for a problem, on average

tune:
  models: [] # presets, Hugging Face ids, folders, or sections as in {name: ID, url: http://HOST:PORT/v1}. []: the command's model
  prompts: [] # presets. []: those that suit the task and the model, unless you set a prompt
  verifiers: [confidence, head, builtin, tests] # tried where they fit, unless you set a verifier. head is one that tune fits
  problems: null # of the training side, to choose on. null: data.limit, or else 200
  solutions: 8 # the largest budget that is tried pays for about this many
  max_tokens: null # the most that the whole run may sample
  undecided: null # a run stores here the prompt, sampling and budget as you left them

labels:
  path: null # a label file, or the folder of a gateway's record. null: label samples of the training problems
  test: [] # label files to measure the trained verifier on
  method: outcome # outcome, monte_carlo, first_error, reference, corruption or judge
  judge: null # the verifier section of that judge, as in {uri: MODEL, url: http://HOST:PORT/v1}
  solutions: 6 # for each problem
  rollouts: 4 # from each step that monte_carlo or first_error probes
  corruptions: null # right solutions of each problem that also get a broken copy. null: all for that method, else none

train:
  problems: null # to sample labels for. null: data.limit
  soft: true # learn soft labels where there are any
  layers: null # that a head pools. null: the one 70% of the way up
  # The rest is for a separate model.
  backbone: null # null: the generator
  init: null # a verifier to start from, in place of the backbone
  lora_rank: null # 0: train every weight. null: every weight if that fits in memory, else 16
  ranks: 1 # on GPUs from verifier.devices on, or from model.devices if that is auto
  zero_stage: 2 # 3 partitions the weights over the ranks too
  offload: none # to host memory: optimizer, or with stage 3 all, which adds the weights
  activation_checkpointing: null # null: if training does not fit without it
  memory_gb: null # that a rank may plan for, in GiB. null: what its GPU has free, or its share of the machine's
  precision: auto # bfloat16 on a GPU and on a CPU that has bf16 products, else float32
  learning_rate: null # null: 5e-5, or 3e-4 with LoRA
  epochs: 2
  max_steps: null
  pack_tokens: 512 # a pack of solutions closes at the first new question after this many, or sooner if there are few labels
  batch_packs: 4 # in one step, over all the ranks
  validation_fraction: 0.1
  validate_every: 25 # steps; a checkpoint is saved each time
  patience: 4 # validations with no gain before it stops

gate:
  path: null # labels to judge on. null: the champion's, or a share of the training labels
  fraction: 0.25
  required: true # false: train even when the labels are such that no verifier could pass
  min_spearman: 0.98 # between an FP8 version's step scores and its parent's
  max_drift: 0.05 # their mean absolute difference

registry:
  name: null # null: GENERATOR-KIND

serve: # `concurrency` requests are searched at once. An API key goes in the variable BRANCHWISE_API_KEY
  host: 127.0.0.1 # one that other machines can reach needs a key, or allow_no_key
  port: 8000
  allow_no_key: false
  allowed_hosts: [] # with no key, further names that a request's Host and Origin may have. * is a wildcard
  queue: 256 # requests that may wait for a place. Any more get 429
  deadline: 300 # seconds, after which a request gets the best answer so far. A request may ask for fewer
  max_budget: 32768 # that a request may ask for
  efforts: { minimal: 0.25, low: 0.5, medium: 1, high: 4, xhigh: 16, max: 64 } # reasoning_effort, in times `budget`
  keep_temperature: false # true: a request with temperature 0 is searched at sampling.temperature, and not decoded greedily
  hang_seconds: 120 # that one pass, or your own code, may hold a worker before it is replaced
  record: false # keep served trees, so that POST /v1/feedback can label them
  record_path: null # their folder. null: BRANCHWISE_HOME/traffic/PORT
  record_mb: 1024 # the most that it holds, in MiB. The oldest files are removed

deploy:
  canaries: 16 # problems of `data` that a release is tried on first. While the outcome is in doubt, the number doubles
  max_canaries: 256 # up to this many
  min_accuracy: 0.0 # on them. Whatever this is, it must beat a constant answer, and be no worse than the release that it replaces
  summary_seconds: 60 # between summaries of the metrics in its MLflow run
  on_promotion: false # scheduled retraining deploys what it promotes
  start_seconds: 1800 # that a release may take to load

workload: decode # or long-prefix, solve, search, memory, bookkeeping, host, rounding, gateway, interference, replicas, bus, features
bench:
  peers: null # of llama.cpp and transformers. null: those that can run
  ik_llama_cpp: null # its program llama-batched-bench, as one more peer of decode and long-prefix
  gguf: null # the model for those two, in as many bits. null: a Llama is converted
  peer_dtype: same # of transformers: or float32, bfloat16
  repeats: 3
  # decode and long-prefix
  branches: [1, 16, 64]
  prompt_tokens: 256
  long_prompt_tokens: 2048
  new_tokens: 32
  # the other workloads
  problems: 16
  width: 16 # candidate steps at each depth of a beam search
  children: 4 # of each path that is kept
  depth: 4
  nodes: [1000, 10000] # in the trees that bookkeeping is timed on
  # host
  host_rows: [1, 64, 512] # in a pass
  host_contexts: [1000, 10000] # tokens in each row's solution when a tick is timed
  host_steps: [50, 500] # at which a separate verifier is timed
  host_budget: 16384 # of each search whose rows a pass are counted
  # features
  features: null # to time, as in [solve,routes]. null: all
  baseline: null # another checkout of Branchwise, which takes turns with this one

plan:
  memory_gb: 79.0 # of one GPU, in GiB: an 80 GB H100's
  reserve_gb: 4.0 # of that, for activations, logits and CUDA itself
  fp8: false # count the layers' matrices in FP8, though the checkpoint is not
  prompt_tokens: 512
  paths: 4 # kept at each depth, as search.width
  children: 4 # sampled from each of them
  depth: 16
  step_tokens: 128
