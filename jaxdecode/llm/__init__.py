"""Prompts in and text out: a scheduler on the host, over the methods of `jaxdecode.loops`."""

from jaxdecode.llm.llm import LLM
from jaxdecode.llm.requests import Answer, Event, Request

__all__ = ["LLM", "Answer", "Event", "Request"]
