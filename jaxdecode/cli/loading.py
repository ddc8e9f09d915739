"""From flags to an `LLM`, and to the options of its calls."""

import argparse
import dataclasses
from typing import Any, Literal, TypeAlias

import jax

from jaxdecode import models
from jaxdecode._core.textfiles import SMALL, read_json
from jaxdecode.cli import runtime, settings
from jaxdecode.cli.options import has_drafter
from jaxdecode.drafters.draft_model import ModelDrafter
from jaxdecode.drafters.interface import DRAFTS, Drafter
from jaxdecode.drafters.lookup import PromptLookup
from jaxdecode.llm import LLM
from jaxdecode.llm.own_settings import usual_dtype
from jaxdecode.models.io.hub import Repository
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.models.loading import load_unread
from jaxdecode.models.narrow import Scheme
from jaxdecode.text import Grammar
from jaxdecode.trees.dynamic import DynamicTree
from jaxdecode.trees.tree import Tree

Drafts: TypeAlias = int | Literal["auto"] | None
_CPU_NODES, _ACCELERATOR_NODES = 16, 32  # The widest pass over a tree.


def load(
    options: argparse.Namespace, new_tokens: int | None, is_one_job: bool = False
) -> tuple[LLM, models.GenerationConfig, dict[str, Any]]:
    """The model, its settings, and what else the flags ask for. See `settings.read`."""
    grammar = _grammar(options)
    runtime.keep_compiled_code()
    # A drafter is made from the model's own matrices, and speech asks the model for its language.
    is_lazy = is_one_job and not (has_drafter(options) or options.audio)
    model = load_model(options.model, options.revision, options.dtype, options.quantize, is_lazy)
    tokenizer = models.load_tokenizer(options.model, revision=options.revision)
    config = settings.read(options, tokenizer.eos, new_tokens)
    drafts = _drafts(options, config)
    drafter = _drafter(model, options, drafts)
    # Among a model's own settings, one beam means no search, as in Transformers.
    has_one_beam = options.num_beams == 1 and not options.model_defaults
    asked = {
        "max_new_tokens": options.max_new_tokens,
        "stop": options.stop or None,
        "grammar": grammar,
        "drafts": drafts if drafter else None,
        "num_beams": 1 if has_one_beam else None,
    }
    llm = LLM(model, tokenizer, drafter=drafter, generation_config=config)
    llm._is_one_job = is_one_job
    return llm, config, asked


def load_model(
    name: str,
    revision: str | None,
    dtype: str | None = None,
    quantize: Scheme | None = None,
    is_lazy: bool = False,
) -> LanguageModel:
    """By default in the dtype that `LLM` would choose."""
    repository = Repository(name, revision)
    dtype = dtype or usual_dtype(repository.settings("config.json"))
    if is_lazy:
        return load_unread(repository, dtype, quantize)
    return models.load_model(name, dtype=dtype, quantize=quantize, revision=revision)


def _grammar(options: argparse.Namespace) -> Grammar | None:
    if options.regex is not None:
        return Grammar.from_regex(options.regex)
    if (path := options.json_schema) is None:
        return None
    if not isinstance(schema := read_json(path.expanduser(), SMALL), dict | bool):
        raise ValueError(f"{path} must hold a JSON schema, got {type(schema).__name__}.")
    try:
        return Grammar.from_json_schema(schema)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _drafts(options: argparse.Namespace, config: models.GenerationConfig) -> Drafts:
    """By default `"auto"`, unless a seed's tokens would then depend on the clock.

    Only sampled drafts do that. All others are matched against the tokens of plain decoding. A
    tree file says how much to draft, so it is used whole.
    """
    if options.drafts is not None or options.medusa_tree:
        return options.drafts
    is_sampling = config.settings["do_sample"] and config.settings["temperature"] > 0
    return DRAFTS if options.draft_model and is_sampling else "auto"


def _drafter(model: LanguageModel, options: argparse.Namespace, drafts: Drafts) -> Drafter | None:
    nodes = _CPU_NODES if jax.default_backend() == "cpu" else _ACCELERATOR_NODES
    depth = min(max(drafts, 1), nodes - 1) if isinstance(drafts, int) else None
    if options.dflash is not None:
        drafter = models.load_dflash(options.dflash, model, tree=nodes)
        deeper = depth and DynamicTree(nodes, min(depth, drafter.network.depth))
        return dataclasses.replace(drafter, tree=deeper or drafter.tree)
    if options.mtp:
        tree = DynamicTree(nodes, depth)
        return models.load_mtp(options.model, model, tree=tree, revision=options.revision)
    if options.eagle is not None:
        return models.load_eagle(options.eagle, model, tree=DynamicTree(nodes, depth))
    if options.medusa is not None:
        fixed = options.medusa_tree and Tree.from_choices(options.medusa_tree)
        medusa = models.load_medusa(options.medusa, model, tree=fixed)
        if not fixed and (nodes := medusa.tree.num_nodes) > 1:
            depth = min(len(medusa.heads.biases), nodes - 1)
            medusa = dataclasses.replace(medusa, tree=DynamicTree(nodes, depth))
        return medusa
    if options.draft_model:
        return ModelDrafter(load_model(options.draft_model, None, options.dtype))
    return PromptLookup() if options.prompt_lookup else None
