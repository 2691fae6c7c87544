"""The kinds of `Generator`. Only this file asks which kind the settings name."""

import os

from branchwise.engine.errors import InputError
from branchwise.engine.generators.chat import ChatGenerator
from branchwise.engine.generators.completions import CompletionsGenerator
from branchwise.engine.generators.local import LocalGenerator
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.models.identity import model_identity
from branchwise.engine.models.model import require_runnable
from branchwise.engine.remote.connection import Connection, Endpoint
from branchwise.engine.runtime.loader import ModelConfig, load_model
from branchwise.engine.runtime.ranks.layout import ONE_PROCESS, Layout
from branchwise.engine.search.generator import Generator


def load_generator(model: ModelConfig, kv: KVConfig, layout: Layout = ONE_PROCESS) -> Generator:
    if not model.url:
        return LocalGenerator(load_model(model, kv, layout))
    if layout.ranks > 1:
        raise InputError("With model.url the server shards the model. Leave out tensor_parallel and pipeline_parallel.")
    key, limits = os.environ.get(model.key_variable, "").strip(), (model.max_requests, model.retry_seconds)
    connection = Connection(Endpoint(model.url, model.section, model.key_variable, key, *limits))
    return (ChatGenerator if model.api == "chat" else CompletionsGenerator)(model, connection)


def identify(model: ModelConfig) -> str:
    """Returns the `identity` that the generator would have if it were loaded now."""
    if model.url:
        return load_generator(model, KVConfig()).identity
    require_runnable(model.name)  # so that no weights are fetched for a model that cannot run
    return model_identity(model.name)
