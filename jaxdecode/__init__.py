"""Exact, fast decoding for language models in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxdecode._core.stopping import FinishReason
from jaxdecode.beam.finalize import Beams, beam_finalize
from jaxdecode.beam.params import BeamParams
from jaxdecode.beam.state import BeamInfo, BeamState, beam_init
from jaxdecode.beam.step import beam_step
from jaxdecode.beam.tree import gather_tree
from jaxdecode.contract.decoder_model import from_decoder
from jaxdecode.contract.flax.routes import from_linen, from_nnx
from jaxdecode.contract.forward import from_forward
from jaxdecode.contract.protocols import Model, SpeculativeModel, TreeModel
from jaxdecode.contract.stepwise import from_step
from jaxdecode.drafters.draft_model import ModelDrafter
from jaxdecode.drafters.eagle import EagleDrafter
from jaxdecode.drafters.interface import Draft, Drafter, DrafterSpec, DraftRequest
from jaxdecode.drafters.lookup import PromptLookup
from jaxdecode.drafters.medusa import MedusaDrafter
from jaxdecode.loops.beams import BeamSearchState
from jaxdecode.loops.drafting import Proposal
from jaxdecode.loops.generate import (
    beam_search,
    beam_search_init,
    beam_search_step,
    generate,
    generate_init,
    generate_step,
    measure_step_costs,
    sample_beams,
    speculative_generate,
    speculative_init,
    speculative_propose,
    speculative_step,
)
from jaxdecode.loops.options import Options
from jaxdecode.loops.output import Generation
from jaxdecode.loops.sampling import GenerateInfo, GenerateState
from jaxdecode.loops.score import Scored, score
from jaxdecode.loops.speculation import Speculation, SpeculativeState
from jaxdecode.loops.stream import StreamInfo, stream
from jaxdecode.processors.bans import (
    BannedWords,
    ForcedTokens,
    MinLength,
    NoRepeatNgram,
    StopSequences,
)
from jaxdecode.processors.bias import LogitBias
from jaxdecode.processors.catalogue import Catalogue
from jaxdecode.processors.guidance import Guidance
from jaxdecode.processors.history import History, history_init
from jaxdecode.processors.penalties import DRY, Penalties
from jaxdecode.processors.pipeline import process
from jaxdecode.processors.processor import Processor
from jaxdecode.reductions.backends import Backend, default_backend
from jaxdecode.sampling.distribution import entropy, filter_logits, renormalize, softmax
from jaxdecode.sampling.draw import Sample, sample, sample_from_probs, sample_with_logprobs
from jaxdecode.sampling.linear import LinearLogprobs, linear_logprobs
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.sampling.ranking import Logprobs, logprobs, top_k
from jaxdecode.slots.calls import slots_admit, slots_init, slots_propose, slots_release, slots_step
from jaxdecode.slots.programs import Slots
from jaxdecode.speculative.candidates import head_top_k, sample_distinct, scatter_drafts
from jaxdecode.speculative.chain import verify_chain, verify_chain_from_probs, verify_ids
from jaxdecode.speculative.paths import PackedPaths, TreeVerdict, accept_paths, pack_paths
from jaxdecode.speculative.policies import TablePolicy, ThroughputPolicy, draft_length
from jaxdecode.speculative.tree import verify_tree
from jaxdecode.speculative.verdict import Verdict
from jaxdecode.trees.dynamic import DynamicTree
from jaxdecode.trees.tree import Tree

if TYPE_CHECKING:
    from jaxdecode.llm import LLM, Answer, Request

__all__ = [
    "DRY",
    "LLM",
    "Answer",
    "Backend",
    "BannedWords",
    "BeamInfo",
    "BeamParams",
    "BeamSearchState",
    "BeamState",
    "Beams",
    "Catalogue",
    "Draft",
    "DraftRequest",
    "Drafter",
    "DrafterSpec",
    "DynamicTree",
    "EagleDrafter",
    "FinishReason",
    "ForcedTokens",
    "GenerateInfo",
    "GenerateState",
    "Generation",
    "Guidance",
    "History",
    "LinearLogprobs",
    "LogitBias",
    "Logprobs",
    "MedusaDrafter",
    "MinLength",
    "Model",
    "ModelDrafter",
    "NoRepeatNgram",
    "Options",
    "PackedPaths",
    "Penalties",
    "Processor",
    "PromptLookup",
    "Proposal",
    "Request",
    "Sample",
    "SamplingParams",
    "Scored",
    "Slots",
    "Speculation",
    "SpeculativeModel",
    "SpeculativeState",
    "StopSequences",
    "StreamInfo",
    "TablePolicy",
    "ThroughputPolicy",
    "Tree",
    "TreeModel",
    "TreeVerdict",
    "Verdict",
    "accept_paths",
    "beam_finalize",
    "beam_init",
    "beam_search",
    "beam_search_init",
    "beam_search_step",
    "beam_step",
    "default_backend",
    "draft_length",
    "entropy",
    "filter_logits",
    "from_decoder",
    "from_forward",
    "from_linen",
    "from_nnx",
    "from_step",
    "gather_tree",
    "generate",
    "generate_init",
    "generate_step",
    "head_top_k",
    "history_init",
    "linear_logprobs",
    "logprobs",
    "measure_step_costs",
    "pack_paths",
    "process",
    "renormalize",
    "sample",
    "sample_beams",
    "sample_distinct",
    "sample_from_probs",
    "sample_with_logprobs",
    "scatter_drafts",
    "score",
    "slots_admit",
    "slots_init",
    "slots_propose",
    "slots_release",
    "slots_step",
    "softmax",
    "speculative_generate",
    "speculative_init",
    "speculative_propose",
    "speculative_step",
    "stream",
    "top_k",
    "verify_chain",
    "verify_chain_from_probs",
    "verify_ids",
    "verify_tree",
]


def __getattr__(name: str) -> Any:
    # These load Flax, Jinja or SciPy, so they wait until they are asked for.
    if name in ("models", "testing", "text", "training"):
        return importlib.import_module(f"jaxdecode.{name}")
    if name in ("LLM", "Answer", "Request"):
        return getattr(importlib.import_module("jaxdecode.llm"), name)
    raise AttributeError(f"module 'jaxdecode' has no attribute {name!r}")
